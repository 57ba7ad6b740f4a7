import re

from support import ROOT
from support.repos import git


def test_lib_holds_only_what_a_zip_download_can_hash_to_the_same_tree():
    for line in git(ROOT, "ls-files", "--stage", "lib").splitlines():
        mode, path = line.split()[0], line.split("\t")[1]
        assert mode == "100644" and not re.search(r"/(\.|dist/)", path), line


def test_links_in_the_docs_resolve():
    documents = [ROOT / name for name in git(ROOT, "ls-files", "*.md").splitlines()]
    links = [
        document.parent / target
        for document in documents
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", document.read_text())
    ]
    assert len(links) > 5
    assert [link for link in links if not link.exists()] == []
