import os

from gpu_runtime.container.links import replace_with_link
from gpu_runtime.linux.confined import Root


def test_what_a_link_displaced_survives_a_later_link_to_another_version(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("the image's")

    with Root(str(tmp_path)) as root, root.directory("/") as directory:
        for version in ("550.1", "570.2"):
            replace_with_link(directory, "libcuda.so.1", f"/opt/driver/libcuda.so.{version}")

    assert os.readlink(tmp_path / "libcuda.so.1") == "/opt/driver/libcuda.so.570.2"
    assert (tmp_path / ".libcuda.so.1.before-gpu-runtime").read_text() == "the image's"
