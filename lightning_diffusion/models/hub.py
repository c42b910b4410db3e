"""Error messages for models that cannot be loaded from the Hub."""

import errno

from lightning_diffusion.errors import first_line


def hub_failure(name: object, error: BaseException, otherwise: str) -> str:
    """Returns a message on why `name` failed to load.

    Its advice is `otherwise`, unless the cause has a known remedy.
    """
    from huggingface_hub.errors import GatedRepoError

    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, GatedRepoError):
            return (
                f"Cannot load {name}: its repository is gated. Accept the licence on its page at huggingface.co, and "
                "log in with `hf auth login` or set HF_TOKEN."
            )
        if getattr(cause, "errno", None) in (errno.EACCES, errno.EROFS):
            return f"Cannot load {name}: {cause}\nIf that is the hub's cache, set HF_HOME to a folder of your own."
        cause = cause.__cause__ or cause.__context__
    return f"Cannot load {name}: {first_line(error)}\n{otherwise}"
