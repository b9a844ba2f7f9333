"""Turn the HTTP that an agent makes outside its recorded tools into tool calls.

Each module of `clients` patches one library and hands its requests to `router`. To add a client, write its `Adapter`
and its patches there, and list it below.
"""

from replaybox._isolation import patches


def install() -> None:
    """Patch each HTTP client, and each library that signs requests, when it is imported."""
    patches.register("aiohttp", "3.14", f"{__name__}.clients.aiohttp:list_patches")
    patches.register("http.client", "3.15", f"{__name__}.clients.stdlib:list_patches")
    patches.register("httpx", "0.29", f"{__name__}.clients.httpx:list_patches")
    patches.register("httpx2", "2.18", f"{__name__}.clients.httpx:list_patches")
    patches.register("requests.adapters", "2.32", f"{__name__}.streams:requests_patches")
    patches.register("urllib3", "2.8", f"{__name__}.clients.urllib3:list_patches")
    patches.register("botocore.auth", "1.45", f"{__name__}.signing:aws_signer_patches")
    patches.register("botocore.credentials", "1.45", f"{__name__}.signing:aws_credential_patches")
    patches.register("google.auth._helpers", "2.63", f"{__name__}.signing:google_patches")
    patches.register("jwt", "2.16", f"{__name__}.signing:jwt_patches")
