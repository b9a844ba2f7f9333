"""Turn the HTTP that an agent makes outside its recorded tools into tool calls.

Each module of `clients` patches one library and hands its requests to `router`. To add a client, write its `Adapter`
and its patches there, and list it below.
"""

from replaybox._isolation import patches


def install() -> None:
    """Patch each HTTP client, and each library that signs requests, when it is imported."""
    patches.register("aiohttp", f"{__name__}.clients.aiohttp:list_patches")
    patches.register("http.client", f"{__name__}.clients.stdlib:list_patches")
    patches.register("httpx", f"{__name__}.clients.httpx:list_patches")
    patches.register("httpx2", f"{__name__}.clients.httpx:list_patches")
    patches.register("requests.adapters", f"{__name__}.streams:requests_patches")
    patches.register("urllib3", f"{__name__}.clients.urllib3:list_patches")
    patches.register("botocore.auth", f"{__name__}.signing:aws_signer_patches")
    patches.register("botocore.credentials", f"{__name__}.signing:aws_credential_patches")
    patches.register("google.auth._helpers", f"{__name__}.signing:google_patches")
    patches.register("jwt", f"{__name__}.signing:jwt_patches")
