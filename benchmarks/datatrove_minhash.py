"""The other side of `duplicates.py`: datatrove's four stages. It takes `CORPUS FOLDER WORKERS`."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.word_tokenizers import WordTokenizer


class BySpaces(WordTokenizer):
    """Splits words at spaces, which is faster than datatrove's default for English, spaCy."""

    def word_tokenize(self, text: str) -> list[str]:
        return text.split()

    def sent_tokenize(self, text: str) -> list[str]:
        return [text]

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return [(0, len(text))]


def main(corpus: str, folder: str, workers: int) -> None:
    config = minhash.MinhashConfig(n_grams=5, num_buckets=14, hashes_per_bucket=8)
    signed, pairs, removed = (f"{folder}/{name}" for name in ("signed", "pairs", "removed"))
    writer = JsonlWriter(f"{folder}/out", compression=None)
    stages = [
        ([JsonlReader(corpus), minhash.MinhashDedupSignature(signed, config, BySpaces())], workers),
        ([minhash.MinhashDedupBuckets(signed, pairs, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(pairs, removed, config)], 1),
        ([JsonlReader(corpus), minhash.MinhashDedupFilter(removed), writer], workers),
    ]
    for number, (steps, tasks) in enumerate(stages):
        logs = f"{folder}/logs/{number}"
        LocalPipelineExecutor(steps, tasks, min(tasks, workers), logs, start_method="fork").run()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
