from itertools import count

from support.gate import SONNET, Host

_ids = count()


class Conversation:
    """An Anthropic client and server in one: the test says what each reply's usage is."""

    def __init__(self, task="The task"):
        self.body = {"model": SONNET, "max_tokens": 200, "system": "Be brief", "tools": []}
        self.messages = [{"role": "user", "content": task}]

    def ask(self, read, write, result="ok", tool="Bash", **changes):
        """`result` is that of the tool call which the reply makes."""
        self.body |= changes
        call = {"type": "tool_use", "id": f"call{next(_ids)}", "name": tool, "input": {}}
        usage = {"cache_read_input_tokens": read, "cache_creation_input_tokens": write}
        reply = {"id": f"msg{next(_ids)}", "type": "message", "model": self.body["model"]}
        reply |= {"content": [call], "usage": usage | {"input_tokens": 0, "output_tokens": 10}}
        Host(reply).send("/v1/messages", self.body | {"messages": self.messages})
        answer = {"type": "tool_result", "tool_use_id": call["id"], "content": result}
        self.messages += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [answer]},
        ]
