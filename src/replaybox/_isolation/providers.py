"""The hosts of models: the one table of what is known of each provider, and the user's own `live_hosts`. Pure.

A route is a path that belongs to the model. Whatever else a provider serves, such as files, memories, batches and
tuned models, is a backend like any other. `llm.recognition` applies the table to requests.
"""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache


@dataclass(frozen=True)
class Route:
    """Requests that ask a model, or that open, continue or read a conversation with one."""

    methods: str
    path: str
    """A pattern for the end of the path. Its group `conversation` is the id of one that the server keeps."""
    bodies: tuple[str, ...] = ()
    """Sets of fields, of which one in the body identifies the route on any host. With "", the path is enough."""
    is_aside: bool = False
    """Whether it is what an SDK does on the side, and no part of the conversation."""


@dataclass(frozen=True)
class Provider:
    """A provider, under the name that stored trials have for it."""

    name: str
    hosts: str = ""
    routes: tuple[Route, ...] = ()
    sdk: str = ""
    """A pattern for the User-Agent of its SDK, which identifies its routes behind a gateway."""
    keys: tuple[str, ...] = ()
    """The variables without which its SDK does not start."""


_ANY = "GET POST DELETE"
_REST = r"(/.*)?"
# Most providers also serve OpenAI's format.
_COMMON = (
    Route("POST", r"/chat/completions", ("model messages",)),
    Route("POST", r"/completions?|/complete", ("model prompt", "prompt max_tokens", "prompt n_predict")),
    Route("POST", r"/v1/responses", ("prompt",)),
    Route(
        "POST",
        r"/responses(/compact|/input_tokens)?",
        ("model input", "model previous_response_id", "model conversation"),
    ),
    Route(_ANY, r"/(v1|openai)/responses/resp_\w+(/cancel|/input_items)?", ("",)),
    Route(_ANY, r"/responses/[^/]+(/cancel|/input_items)?"),
    Route("POST", r"/embeddings", ("model input", "model prompt")),
    Route("POST", r"/(rerank|moderations|(de)?tokenize|images/(generations|edits|variations))"),
    Route("POST", r"/audio/(speech|transcriptions|translations)"),
    Route("GET", r"/(v\d\w*|openai)/models(/.+)?"),
)
_OPENAI = (
    *_COMMON,
    Route("POST", r"/conversations"),
    Route(_ANY, r"/conversations/(?P<conversation>[^/]+)(/items(/[^/]+)?)?"),
    Route("POST", r"/threads(/runs)?|/agents/sessions|/realtime/(client_secrets|calls|\w*sessions)|/videos"),
    Route(_ANY, rf"/(threads|agents/sessions)/(?P<conversation>[^/]+){_REST}"),
    Route("GET", r"/videos/[^/]+(/content)?"),
    Route("POST", r"/v1/traces/ingest", is_aside=True),
)
_MESSAGES = (Route("POST", r"/v1/messages(/count_tokens)?", ("model previous_message_id", "messages max_tokens")),)
_ANTHROPIC = (
    *_COMMON,
    *_MESSAGES,
    Route("POST", r"/v1/sessions"),
    Route(_ANY, rf"/v1/sessions/(?P<conversation>[^/]+){_REST}"),
)
_GOOGLE = (
    *_COMMON,
    Route("POST", r":(generateContent|streamGenerateContent|countTokens|computeTokens)", ("contents",)),
    Route("POST", r":(embedContent|batchEmbedContents)", ("content", "requests")),
    Route("POST", r"[:/](rawPredict|streamRawPredict)", ("messages",)),
    Route("POST", r"/models/[^/]+:(predict|predictLongRunning|fetchPredictOperation)|/endpoints/[^/]+:predict"),
    Route("POST", r"/reasoningEngines/[^/]+:(query|streamQuery)", ("input",)),
    Route("POST", r"/v1\w*/interactions", ("model input", "agent input")),
    Route("POST", r"/interactions"),
    Route(_ANY, r"/interactions/[^/]+(/cancel)?|/cachedContents(/[^/]+)?"),
    Route("GET", r"/publishers/[^/]+/models(/[^/]+)?|/models/[^/]+/operations/[^/]+"),
)
_BEDROCK = (
    *_COMMON,
    *_MESSAGES,
    Route("POST", r"/model/.+/(converse|converse-stream|count-tokens)", ("messages", "promptVariables", "input")),
    Route("POST", r"/model/.+/invoke(-with-\w+-stream)?", ("messages", "prompt", "inputText", "message", "texts")),
    Route("POST", r"/guardrail/[^/]+/version/[^/]+/apply", ("source content",)),
    Route("POST", r"/agents/[^/]+/agentAliases/[^/]+/sessions/(?P<conversation>[^/]+)/text", ("",)),
    Route("POST", r"^/agents/(?P<conversation>[^/]+)", ("foundationModel instruction",)),
    Route("POST", r"/retrieveAndGenerate(Stream)?", ("input",)),
    Route("POST", r"/agenticRetrieveStream", ("messages",)),
    Route("POST", r"^/flows/[^/]+/aliases/[^/]+", ("inputs",)),
    Route("POST", r"^/(generateQuery|optimize-prompt|harnesses/invoke|runtimes/.+/invocations)"),
)
_MISTRAL = (
    *_COMMON,
    Route("POST", r"/v1/conversations", ("inputs model", "inputs agent_id")),
    # This copies a conversation, and so adds to none that exists.
    Route("POST", r"/v1/conversations/[^/]+/restart", ("inputs from_entry_id",)),
    Route("POST", r"/v1/conversations/(?P<conversation>[^/]+)", ("inputs stream", "inputs completion_args")),
    Route(_ANY, r"/v1/conversations/(?P<conversation>[^/]+)(/history|/messages)?"),
    Route("POST", r"/v1/agents/completions", ("agent_id messages",)),
    Route("POST", r"/v1/(ocr|(chat/)?classifications)"),
)
_COHERE = (
    *_COMMON,
    Route("POST", r"/v[12]/chat", ("model message", "message chat_history", "message preamble")),
    Route("POST", r"/v1/generate", ("model prompt",)),
    Route("POST", r"/v[12]/(embed|rerank)", ("model texts", "model query documents")),
    Route("POST", r"/v[12]/(classify|summarize|parse)"),
)
_OLLAMA = (
    Route("POST", r"/api/(generate|embed)", ("model prompt", "model input")),
    Route("POST", r"/api/show", ("name", "model"), is_aside=True),
)


def _compatible(name: str, hosts: str, *routes: Route) -> Provider:
    return Provider(name, hosts, (*_COMMON, *_MESSAGES, *routes), keys=(f"{name.upper()}_API_KEY",))


PROVIDERS = (
    Provider("openai", r"(\w+\.)?api\.openai\.com", _OPENAI, r"^(Async)?OpenAI/|^Agents/", ("OPENAI_API_KEY",)),
    Provider(
        "azure_openai",
        r".+\.(openai|cognitiveservices|(models|services|inference)\.ai)\.azure\.(com|us|cn)"
        r"|[\w-]+\.api\.cognitive\.microsoft\.com|models\.github\.ai",
        (*_OPENAI, *_MESSAGES),
        r"^(Async)?AzureOpenAI/",
        ("AZURE_OPENAI_API_KEY",),
    ),
    Provider("anthropic", r"api\.anthropic\.com", _ANTHROPIC, r"^(Async)?Anthropic\w*/", ("ANTHROPIC_API_KEY",)),
    Provider("gemini", r"generativelanguage\.googleapis\.com", _GOOGLE, r"google-genai-sdk/", ("GEMINI_API_KEY",)),
    Provider("google", r"([\w-]+-)?aiplatform(\.\w+\.rep)?\.googleapis\.com", _GOOGLE, keys=("GOOGLE_API_KEY",)),
    Provider(
        "aws",
        r"bedrock-(runtime|mantle|agent-runtime|agentcore)(-fips)?\.[\w-]+\.(amazonaws\.com(\.cn)?|api\.aws)",
        _BEDROCK,
        keys=("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ),
    Provider("mistral", r"(api|codestral)\.mistral\.ai", _MISTRAL, r"^mistral-client-", ("MISTRAL_API_KEY",)),
    Provider("co", r"api\.cohere\.(ai|com)", _COHERE, r"^cohere/", ("CO_API_KEY",)),
    Provider("ollama", routes=(*_OLLAMA, Route("GET", r"/api/(tags|version|ps)", is_aside=True)), sdk=r"^ollama-"),
    Provider("tiktoken", r"openaipublic\.blob\.core\.windows\.net", (Route("GET", r"/.*", is_aside=True),)),
    Provider("huggingface", r"router\.huggingface\.co", (*_COMMON, Route("POST", r"/models/.+"))),
    Provider("others", r"api\.(moonshot|sambanova|voyageai|deepinfra)\.(ai|com)", (*_COMMON, *_MESSAGES)),
    _compatible("cerebras", r"api\.cerebras\.ai"),
    _compatible("deepseek", r"api\.deepseek\.com", Route("GET", r"^/models")),
    _compatible("fireworks", r"api\.fireworks\.ai"),
    _compatible("groq", r"api\.groq\.com"),
    _compatible("openrouter", r"openrouter\.ai", Route("GET", r"/v1/generation", is_aside=True)),
    _compatible("together", r"api\.together\.(ai|xyz)"),
    _compatible("xai", r"api\.x\.ai"),
)


@lru_cache(maxsize=1024)
def provider_at(host: str) -> Provider | None:
    return next((each for each in PROVIDERS if each.hosts and re.fullmatch(each.hosts, host.rstrip("."))), None)


@lru_cache(maxsize=256)
def provider_of_sdk(user_agent: str) -> Provider | None:
    return next((each for each in PROVIDERS if each.sdk and re.search(each.sdk, user_agent)), None)


@lru_cache(maxsize=1024)
def is_listed(host: str, port: int | None, live_hosts: tuple[str, ...]) -> bool:
    """An entry is a host, `host:port` or a URL; `*` is a wildcard."""
    for entry in live_hosts:
        authority = entry.lower().rpartition("://")[2].partition("/")[0]
        name, colon, wanted = authority.rpartition(":")
        if not colon or "]" in wanted or (":" in name and "]" not in name):
            name, wanted = authority, "*"
        if fnmatchcase(host.lower(), name.strip("[]")) and wanted in ("*", str(port)):
            return True
    return False
