from pinfold.project.locks.markers import are_equivalent

ARM, INTEL = "platform_machine == 'aarch64'", "platform_machine == 'x86_64'"
LINUX = "sys_platform == 'linux'"


def test_markers_are_equivalent_only_if_they_always_agree():
    spread = f"({ARM} and {LINUX}) or ({INTEL} and {LINUX})"
    assert are_equivalent(spread, f"({ARM} or {INTEL}) and {LINUX}")
    assert not are_equivalent(spread, f"{ARM} or {INTEL} and {LINUX}")
    assert not are_equivalent(spread, f"({spread}) and extra == 'gpu'")
    assert not are_equivalent(spread, "") and are_equivalent("", "")
