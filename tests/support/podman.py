"""One Podman for the whole test run, set up by whichever process needs it first."""

from tests.support.servers import lab, locked


def start_podman(shared_folder):
    with locked(shared_folder / "starting-podman"):
        return lab("podman.sh", "up", env={"LAB_DIR": str(shared_folder)})


def stop_podman(shared_folder):
    if (shared_folder / "podman").exists():
        lab("podman.sh", "down", env={"LAB_DIR": str(shared_folder)})
