"""What people have under a model's name when they do not have the model."""

import re

_ARCHIVES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!")
_DOWNLOAD = "Download the real file with `hf download`, or open the repo here by its name."


def explain(head: bytes) -> str | None:
    """The rest of a sentence that starts with the file's name."""
    utf16 = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = head.decode("utf-16" if utf16 else "utf-8-sig", errors="replace").lstrip().lower()
    if not head:
        return f"is empty (0 bytes): the download or save did not finish. {_DOWNLOAD}"
    if text.startswith("version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repo, or use `hf download`."
    if re.match(r"<(!doctype|html|head|body|!--|meta|script)", text):
        return (
            "is an HTML page, not the weights: a login page, or a /blob/ link saved in place of /resolve/. " + _DOWNLOAD
        )
    if re.match(r'<\?xml|<error|\{\s*"(error|message)"|entry not found|access to |invalid username', text):
        return f"is a server's error message, not the weights. Check your access. {_DOWNLOAD}"
    if head.startswith(_ARCHIVES):
        return "is a compressed archive. Unpack it and open the file inside."
    if head[257:262] == b"ustar":
        return "is a tar archive, or a PyTorch file from before 2017. Unpack it, or load and save it again with torch."
    if head[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "is in a GGML format older than GGUF. Convert it with llama.cpp."
    if not head.strip(b"\0"):
        return f"starts with nothing but zero bytes, as an unfinished download does. {_DOWNLOAD}"
    return None
