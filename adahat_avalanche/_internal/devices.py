"""Check a device that the user has named."""

import torch


def usable_device(name: str | torch.device) -> torch.device:
    """The device, once it has computed something and handed it back."""
    try:
        torch.ones(1, device=name).add(1).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:  # Each backend is absent in its own way.
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ValueError(
            f"Cannot use the device {str(name)!r} ({cause}). Choose another, such as cpu."
        ) from error
    return torch.device(name)
