"""Record and replay the Anthropic SDK's tool runner. Run: python examples/frameworks/with_anthropic.py"""

from anthropic import Anthropic, beta_tool
from demo_shop import get_order, model, record_then_replay, refund

from replaybox import wrap

tools = wrap([beta_tool(get_order), beta_tool(refund)], tools={"get_order": {"read_only": True}})


def run(prompt):
    runner = Anthropic(base_url=model.url, api_key="none").beta.messages.tool_runner(
        model="scripted", max_tokens=1024, tools=tools, messages=[{"role": "user", "content": prompt}]
    )
    return runner.until_done().content[0].text


with model:
    record_then_replay(run)
