"""The default threads respect a container's CPU quota, here read from stand-in files."""

import pytest

from layerbook.engines import cores
from layerbook.engines.cpu import CpuEngine, target

V2 = "30 25 0:26 {root} {folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "31 25 0:27 {root} {folder} rw - cgroup cgroup rw,cpu,cpuacct\n"
CPUSET = "32 25 0:28 {root} {folder} rw - cgroup cgroup rw,cpuset\n"


def v1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def enter(groups, mount, files, root="/"):
        folder = tmp_path / "sys fs"
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        (tmp_path / "cgroup").write_text(groups + "\n")
        escaped = str(folder).replace(" ", r"\040")
        (tmp_path / "mountinfo").write_text(mount.format(root=root, folder=escaped))
        monkeypatch.setattr(cores, "_PROCESS", tmp_path)

    return enter


@pytest.mark.parametrize(
    ("limit", "threads"),
    [
        ("max 100000", 16),
        ("200000 100000", 2),
        ("200000 50000", 4),
        ("10000 100000", 1),
        ("120000 100000", 1),
        ("250000 100000", 3),
        ("6400000 100000", 16),
        ("1 0", 16),
        ("", 16),
    ],
)
def test_a_quota_is_rounded_to_whole_cores(container, limit, threads):
    container("0::/", V2, {"cpu.max": limit + "\n"})
    assert cores.within_quota(16) == threads


NESTED = {"a/cpu.max": "3 1", "a/b/cpu.max": "max 1", "a/b/c/cpu.max": "5 1", "d/cpu.max": "1 1"}


@pytest.mark.parametrize(
    ("groups", "mount", "files", "root", "threads"),
    [
        ("0::/a/b/c", V2, NESTED, "/", 3),
        ("0::/pod/a/b/c", V2, NESTED, "/pod", 3),
        ("0::/../d", V2, NESTED | {"cpu.max": "4 1"}, "/", 4),
        ("3:cpu,cpuacct:/docker/x\n0::/", V1, v1(".", 200000), "/docker/x", 2),
        ("3:cpu,cpuacct:/a/b\n2:cpuset:/", V1, v1("a", 400000) | v1("a/b", -1), "/", 4),
        ("3:cpu,cpuacct:/a", V1, v1("a", -1), "/", 16),
        ("3:cpu,cpuacct:/\n2:cpuset:/", CPUSET, v1(".", 100000), "/", 16),
        ("nonsense", V2, {"cpu.max": "1 1"}, "/", 16),
    ],
)
def test_the_least_quota_above_the_process_counts(container, groups, mount, files, root, threads):
    container(groups, mount, files, root)
    assert cores.within_quota(16) == threads


def test_a_system_without_control_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "_PROCESS", tmp_path)
    assert cores.within_quota(16) == 16


def test_only_the_default_is_held_to_the_quota(container, monkeypatch):
    container("0::/", V2, {"cpu.max": "200000 100000"})
    monkeypatch.setattr(target, "cores", lambda: 8)
    assert [CpuEngine(threads).threads for threads in (None, 1, 4, 64)] == [2, 1, 4, 8]
