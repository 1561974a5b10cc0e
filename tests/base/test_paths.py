import os

from dvfsd.base.paths import make_own_dir


def test_a_new_directory_is_readable_under_any_umask_and_an_old_one_is_left_as_it_is(tmp_path):
    tmp_path.chmod(0o700)
    umask = os.umask(0o077)
    try:
        inner = make_own_dir(tmp_path / "run" / "simulated")
        make_own_dir(tmp_path)
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in (inner, inner.parent, tmp_path)] == [0o755, 0o755, 0o700]
