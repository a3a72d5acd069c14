"""What is learned from a conversation, under templates with the habits of well-known models'."""

import json
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.finetune.files import learned, lines, marked, parquet, say, with_template

PROMPT = "{% if add_generation_prompt %}assistant>{% endif %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}"
)
TOOLS = "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }};{% endfor %}"
ASK, ANSWER = say("user", "Wind?"), say("assistant", "West.")
TWO = [ASK, ANSWER, say("user", "Rain?"), say("assistant", "None.")]
BOTH = "user>Wind?</s>assistant>⟦West.</s>⟧user>Rain?</s>assistant>⟦None.</s>⟧"
GAUGE = {"name": "gauge", "description": "Reads it."}
CALL = {"type": "function", "function": {"name": "gauge", "arguments": {"at": "é"}}}
CALLED = 'user>Wind?</s>assistant>⟦gauge{"at": "é"}</s>⟧'


def template(body="{{ m.content }}", head="{{ m.role }}>", before="", after=PROMPT):
    return f"{before}{{% for m in messages %}}{head}{body}</s>{{% endfor %}}{after}"


@pytest.fixture(scope="module")
def chat(read, tokenizer):
    """Gives a row's marked text and its warnings."""
    changed = with_template(tokenizer, "")

    def chat(text, messages=None, date=None, **columns):
        changed.chat_template = text
        data = read(lines({"messages": messages, **columns}), tokenizer=changed, date=date)
        return "\n".join([*marked(data, changed), *data.summary.warnings()])

    return chat


THOUGHT_OUT = "{{ m.content.split('</think>')[-1] }}"
HABITS = {
    "plain": (template(), BOTH),
    "always a header": (template(after="assistant>"), BOTH),
    "the prompt opens the reasoning": (
        template(THOUGHT_OUT, after=PROMPT.replace(">", "><think>")),
        BOTH,
    ),
    "only the last answer has a block for reasoning": (
        template("{{ '<think></think>' * (loop.last and m.role == 'assistant') }}{{ m.content }}"),
        BOTH.replace("⟦None", "⟦<think></think>None"),
    ),
    "a token after the last turn": (
        template(after="{{ 'assistant>' if add_generation_prompt else '<unk>' }}"),
        BOTH.replace("None.</s>", "None.</s><unk>"),
    ),
    "no header": (
        template(head="{{ '<s>' * (m.role == 'user') }}", after=""),
        "<s>Wind?</s>⟦West.</s>⟧<s>Rain?</s>⟦None.</s>⟧",
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_the_answers_are_learned_and_no_header(chat, habit):
    text, expected = HABITS[habit]
    assert chat(text, TWO) == expected


def test_system_text_that_moves_to_the_open_question_is_kept(chat):
    moving = (
        "{% for m in messages[1:] %}{{ m.role }}>"
        "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}</s>{% endfor %}"
    )
    found = chat(moving + PROMPT, [say("system", "Briefly. "), *TWO])
    assert found == BOTH.replace("Rain", "Briefly. Rain")


def test_a_template_may_number_the_turns(chat):
    prompt = "{% if add_generation_prompt %}{{ messages | length }}>{% endif %}"
    found = chat(template(head="{{ loop.index0 }}>", after=prompt), [ASK, ANSWER] * 4)
    assert found == "".join(f"{n}>Wind?</s>{n + 1}>⟦West.</s>⟧" for n in range(0, 8, 2))


WORDS = st.lists(st.sampled_from(["a", "t", " ", "\n", ">", "assistant>"]), max_size=4).map("".join)
TURNS = st.tuples(st.sampled_from(["user", "tool", "assistant", "assistant"]), WORDS, st.booleans())


@settings(max_examples=60)
@given(st.lists(TURNS, max_size=7), st.sampled_from(["plain", "always a header"]))
def test_any_conversation_teaches_its_weighted_answers_and_nothing_else(chat, turns, habit):
    turns = [("user", "a", True), *turns, ("assistant", "a", True)]
    expected = "".join(
        f"{role}>⟦{text}</s>⟧"
        if role == "assistant" and weight and text.strip()
        else f"{role}>{text}</s>"
        for role, text, weight in turns
    )
    messages = [say(role, text, weight=int(weight)) for role, text, weight in turns]
    assert chat(HABITS[habit][0], messages).removeprefix(expected)[:9] in ("", "\nan empty")


def test_a_row_with_no_answer_to_learn_is_counted(read, tokenizer):
    unwanted, empty = [ASK, ANSWER | {"weight": 0}], [ASK, say("assistant", " ")]
    rows = [{"messages": each} for each in (unwanted, empty, [ANSWER, *TWO[2:]], empty)]
    data = read(lines(*rows, {"id": 5, "text": ""}))
    assert tokenizer.decode(learned(data)) == "None.</s>"
    assert data.summary.warnings() == [
        "a row whose answers all have the weight 0 is left out (line 1)",
        "an empty answer is not learned (2 times, first line 2)",
        "an assistant's message that opens a conversation is not learned (line 3)",
        'a row with nothing in "text" is left out (line 5)',
    ]
    with pytest.raises(ValueError, match=r"no text to learn from; .* weight 0"):
        read(lines(rows[0]))


def test_earlier_answers_in_a_prompt_are_not_learned(chat):
    found = chat(template(), prompt=TWO[:3], completion=TWO[3:], system="Hm.")
    assert found == "system>Hm.</s>" + BOTH.replace("⟦West.</s>⟧", "West.</s>")


AS_STRING = {"name": "gauge", "arguments": json.dumps({"at": "é"})}
SPELLINGS = [
    {"role": "assistant", "tool_calls": [CALL]},
    say("assistant", None, tool_calls=[{"function": AS_STRING}]),
    say("assistant", "", function_call=AS_STRING),
    {"from": "function_call", "value": json.dumps(CALL["function"])},
]


@pytest.mark.parametrize("call", SPELLINGS)
def test_tools_and_calls_are_written_as_the_format_means_them(chat, call):
    text, expected = template("{{ m.content }}" + CALLS, before=TOOLS), "gauge: Reads it.;" + CALLED
    tools = [{"type": "function", "function": GAUGE}]
    for columns in {"tools": tools}, {"tools": json.dumps(tools)}, {"functions": [GAUGE]}:
        assert chat(text, [ASK, call], **columns) == expected


def test_a_template_may_want_arguments_as_text(chat):
    joining = CALLS.replace(" }}{{ c.function.arguments | tojson", " + c.function.arguments")
    for calls in (joining, CALLS.replace(" | tojson", "")):
        for call in SPELLINGS[:2]:
            assert chat(template("{{ m.content }}" + calls), [ASK, call]) == CALLED


def test_parquet_adds_no_keys_to_a_call(read, tokenizer):
    other = {"function": {"name": "gauge", "arguments": {"hour": 6}}}
    rows = [{"messages": [ASK, say("assistant", None, tool_calls=[c])]} for c in (CALL, other)]
    calling = with_template(tokenizer, template("{{ m.content }}" + CALLS))
    data = read(parquet(rows), "a.parquet", tokenizer=calling)
    assert marked(data, calling) == [CALLED, CALLED.replace('"at": "é"', '"hour": 6')]


THINKING = say("assistant", "<think>Look up.</think>West.")
NO_DEVELOPER = template("{{ m.content if m.role != 'developer' }}")
REFUSED = {
    "no chat template": (None, TWO),
    "refuses it: roles must alternate": ("{{ raise_exception('roles must alternate') }}", TWO),
    "drops message 1, of the role user": ("{{ messages[-1].content }}", TWO),
    "drops message 1, of the role developer": (NO_DEVELOPER, [say("developer", "Wind?"), *TWO]),
    "drops a tool call of message 2": (template(), [ASK, SPELLINGS[0]]),
    "drops a tool call of message 4": (
        template("{{ m.content }}{{ m.tool_calls[0] | tojson if m.tool_calls }}"),
        [*TWO[:3], say("assistant", "", tool_calls=[CALL, CALL])],
    ),
    "drops message 2": (template(THOUGHT_OUT), [ASK, say("assistant", "<think>Hm.</think>")]),
    "does not add message": (template().replace("in messages", "in messages | reverse"), TWO),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_template_that_would_lose_the_meaning_is_refused(chat, cause):
    with pytest.raises(ValueError, match=f"line 1: .*{cause}"):
        chat(*REFUSED[cause])


COUNTED = [
    ("an answer's reasoning", template(THOUGHT_OUT), THINKING, {}),
    ("an answer's reasoning", template(), ANSWER | {"reasoning_content": "Look up."}, {}),
    ("a row's tools", template(), ANSWER, {"functions": [GAUGE]}),
    (
        "the text beside a tool call",
        template("{{ m.content if not m.tool_calls }}" + CALLS),
        ANSWER | {"tool_calls": [CALL]},
        {},
    ),
]


@pytest.mark.parametrize(("what", "text", "answer", "columns"), COUNTED)
def test_what_else_a_template_drops_is_counted(chat, what, text, answer, columns):
    sequence, warning = chat(text, [ASK, answer], **columns).split("\n")
    assert sequence in ("user>Wind?</s>assistant>⟦West.</s>⟧", CALLED)
    assert warning.startswith(f"the chat template drops {what};") and warning.endswith("(line 1)")


def test_reasoning_that_the_template_keeps_is_learned(chat):
    assert chat(template(), [ASK, THINKING]).endswith(">⟦<think>Look up.</think>West.</s>⟧")


def test_without_a_template_a_prompt_and_its_answer_are_joined(chat):
    expected = "Wind?\n\nToday.⟦West.</s>⟧"
    assert chat(None, instruction="Wind?", input="Today.", output="West.") == expected
    assert chat(None, [say("user", "Wind?\n\nToday."), ANSWER]) == expected


def test_the_date_is_the_runs(chat):
    dated = template(before="{{ strftime_now('%Y') }}")
    assert chat(dated, TWO, date=datetime(1999, 1, 1)) == "1999" + BOTH


@pytest.mark.parametrize("habit", HABITS)
def test_the_templates_work_is_linear_in_the_turns(read, tokenizer, habit):
    counting, sizes = with_template(tokenizer, HABITS[habit][0]), []

    def counted(messages, *, apply=counting.apply_chat_template, **options):
        sizes.append(len(messages))
        return apply(messages, **options)

    counting.apply_chat_template = counted
    data = read(lines({"messages": TWO * 50}), tokenizer=counting, length=10**4)
    assert counting.decode(learned(data)).count("West.</s>") == 50
    assert sum(sizes) < 12 * 200  # whole prefixes would be 100 for each message
