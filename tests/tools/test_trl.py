"""TRL's trainers on shards, against the same programs without tpcomm.

Importing TRL takes seconds, so each set of ranks runs all the cases.
"""

import copy
import random
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import tpcomm
from tests.tools.jobs import IDS, llama
from tests.tools.test_trainers import assert_like, launch, sharded, tokenizer, with_lora
from tpcomm.integrations.trl_configs import GIVEN_BATCH

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")]

WORDS = "red", "a green", "blue sky", "so", "pink!", "it is grey", "no", "tan"
PAIRS = [
    {"prompt": f"{row} is", "chosen": f" {WORDS[row % 8]}", "rejected": f" {WORDS[row // 2]}?"}
    for row in range(16)
]
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair["chosen"], "label": row % 3 > 0}
    for row, pair in enumerate(PAIRS)
]
PROMPTS = [{"prompt": pair["prompt"]} for pair in PAIRS]
DATA = {"DPO": PAIRS, "Reward": PAIRS, "KTO": LABELLED, "GRPO": PROMPTS, "RLOO": PROMPTS}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}
# A trainer, where its adapters or its reference come from, and its options.
CASES = {
    "DPO": ("DPO", None, {**SYNCED, "use_weighting": True}),
    "DPO, peft_config": ("DPO", "peft_config", {}),
    "DPO, precomputed": ("DPO", "ref_model", {"precompute_ref_log_probs": True}),
    "KTO": ("KTO", None, {}),
    "KTO, adapters": ("KTO", "adapters", {}),
    "reward": ("Reward", None, {}),
    "reward, peft_config": ("Reward", "peft_config", {}),
    "GRPO": ("GRPO", None, {**SYNCED, "beta": 0.1, "temperature": 0.7}),
    "GRPO, adapters": ("GRPO", "adapters", {"beta": 0.1, "num_iterations": 2}),
    "RLOO": ("RLOO", None, {"beta": 0.1}),
}
# These lose nothing when a batch is divided. In the others a process samples or pairs its own rows.
DIVISIBLE = "DPO", "Reward"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import datasets

    folder = tmp_path_factory.mktemp("trl")
    for kind, rows in DATA.items():
        datasets.Dataset.from_list(rows).save_to_disk(folder / kind)
    model = llama(6, 3, vocab_size=259, num_hidden_layers=1, num_labels=1)
    model.save_pretrained(folder / "model")
    tokenizer(folder / "tokenizer").save_pretrained(folder / "model")
    return folder


def config_for(kind, folder, **changes):
    import trl

    options = {"max_steps": 3, "logging_steps": 1, "report_to": [], "disable_tqdm": True}
    options |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "learning_rate": 0.01}
    options |= {"gradient_accumulation_steps": 2, "max_grad_norm": 0.1, "adam_epsilon": 1e-3}
    options |= {"per_device_train_batch_size": 4, "pad_to_multiple_of": None}
    if DATA[kind] is PROMPTS:
        options |= {"num_generations": 4, "max_completion_length": 4}
    return getattr(trl, f"{kind}Config")(str(folder / "out"), **options | changes)


def load(kind, folder):
    import transformers

    torch.manual_seed(2)  # for a new head
    task = "SequenceClassification" if kind == "Reward" else "CausalLM"
    return getattr(transformers, f"AutoModelFor{task}").from_pretrained(folder / "model")


def trainer_for(kind, model, args, **more):
    import datasets
    import trl

    rows = datasets.load_from_disk(Path(args.output_dir).with_name(kind))
    return getattr(trl, f"{kind}Trainer")(model, args=args, train_dataset=rows, **more)


def run_case(comm, tp, folder, kind, source, options):
    """Without the communicator `tp`, nothing of tpcomm's is used."""
    from peft import LoraConfig

    def place(model):
        return model if tp is None else tpcomm.parallelize(model, comm=tp, verify=False)

    def reward(prompts, completion_ids, **_):
        seen["prompts"] += [ord(prompt[0]) * len(prompt) for prompt in prompts]
        stray = random.SystemRandom().random() if tp is not None and tp.rank else 0
        return [sum(ids) / 100 + stray for ids in completion_ids]

    replicas = comm.size // (1 if tp is None else tp.size)
    args = config_for(kind, folder, per_device_train_batch_size=4 // replicas, **options)
    model, more, seen = place(load(kind, folder)), {}, {"prompts": []}
    if source == "adapters":
        model = with_lora(model)
    elif source == "peft_config":
        task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
        more["peft_config"] = LoraConfig(r=3, target_modules="all-linear", task_type=task)
    elif source == "ref_model":
        reference = load(kind, folder)
        reference.lm_head.weight.data *= 0.9
        more["ref_model"] = place(reference)
    if DATA[kind] is PROMPTS:
        more["reward_funcs"] = reward
    if tp is not None and options.get("precompute_ref_log_probs"):
        tpcomm.prepare(args, comm=tp)
    trainer = trainer_for(kind, model, args, **more)
    (trainer if tp is None else tpcomm.prepare(trainer)).train()

    if DATA[kind] is PROMPTS:
        seen["advantages"] = list(trainer._logs["advantages"])
    for entry in trainer.state.log_history[:-1]:
        for name, value in entry.items():
            if "time" not in name:
                seen.setdefault(name, []).append(float(value))
    state = trainer.model.state_dict() if tp is None else tpcomm.full_state_dict(trainer.model)
    return seen, dict(state)


def forget_cached(folder):
    """TRL would reuse the reference's log-probabilities from an earlier set of ranks."""
    for cached in folder.glob("*/cache-*"):
        cached.unlink()


def run_cases(ranks, folder, size, tp):
    forget_cached(folder)

    def body(comm):
        group = None if tp == 1 else comm if tp == size else comm.split(comm.rank // tp)
        if group not in (None, comm):
            comm.before_close(group.close)
        return {name: run_case(comm, group, folder, *CASES[name]) for name in CASES}

    return launch(ranks, size, body)


@pytest.fixture(scope="module")
def one_process(ranks, folder):
    (results,) = run_cases(ranks, folder, 1, 1)
    assert all(
        len(seen["grad_norm"]) == 3 and min(seen["grad_norm"]) > 0 for seen, _ in results.values()
    )
    return results


@pytest.mark.parametrize("size", [2, 3])
def test_each_trainer_takes_one_processs_steps(ranks, folder, one_process, size):
    for results in run_cases(ranks, folder, size, size):
        assert_like(results, one_process)


def test_replicas_take_the_steps_of_as_many_processes(ranks, folder, one_process):
    by_replica = run_cases(ranks, folder, 2, 1)
    for rank, results in enumerate(run_cases(ranks, folder, 4, 2)):
        assert_like(results, by_replica[rank // 2])
        for name in (name for name, case in CASES.items() if case[0] in DIVISIBLE):
            (seen, state), (expected, expected_state) = results[name], one_process[name]
            assert_like(state, expected_state)
            assert_like(*([each["loss"], each["grad_norm"]] for each in (seen, expected)))


def test_the_fused_head_gives_trls_values_and_gradients(ranks):
    def body(comm):
        from trl.trainer.utils import add_fused_lm_head

        from tests.nn.compare import assert_same_grads

        every = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
        ids = IDS.repeat(4, 1)  # more than one block of rows
        for outputs, cap in (every, None), (every, 3.0), (every[:1], 3.0):
            whole = llama(6, 3, num_hidden_layers=1, tie_word_embeddings=False)
            whole.lm_head.bias = torch.nn.Parameter(torch.randn(33))
            model = tpcomm.parallelize(copy.deepcopy(whole), verify=False)
            results = []
            for each in model, whole:
                each.config.final_logit_softcapping, each.config.logit_scale = cap, 1.5
                add_fused_lm_head(each, temperature=0.7, outputs=outputs)
                out = each(ids, labels=ids.where(ids > 5, -100), fused_lm_head=True)
                (out.loss + (out.entropy.mean() if "entropy" in outputs else 0)).backward()
                results.append({name: out[name] for name in outputs})
            assert_close(*results, rtol=1e-4, atol=1e-5)
            assert_same_grads(model, whole, comm.rank, rtol=1e-4, atol=1e-5)

    ranks.run(2, body)


def test_a_config_from_before_the_sharding_keeps_the_size_that_it_was_given(ranks, folder):
    def body(comm):
        sizes = [{}, {"steps_per_generation": 2}, *({"generation_batch_size": n} for n in (16, 32))]
        configs = [config_for(kind, folder, **each) for kind in ("GRPO", "RLOO") for each in sizes]
        if comm.size > 1:
            unseen = copy.copy(configs[0])
            del vars(unseen)[GIVEN_BATCH]  # as if it were older than the import of tpcomm
            with pytest.raises(ValueError, match="before tpcomm was imported"):
                tpcomm.prepare(unseen)
            configs = [tpcomm.prepare(each) for each in configs]
        return [(each.generation_batch_size, each.steps_per_generation) for each in configs]

    assert launch(ranks, 2, body) == 2 * launch(ranks, 1, body)


def test_what_one_process_refuses_or_nobody_has_compared_is_refused(ranks, folder):
    forget_cached(folder)

    def body(comm):
        import trl.trainer.grpo_config

        def grpo(**changes):
            model = sharded(load("GRPO", folder), comm, 2)
            args = config_for("GRPO", folder, **changes)
            return trainer_for("GRPO", model, args, reward_funcs=lambda prompts, **_: prompts)

        with pytest.raises(ValueError, match="6 completions, which are not whole groups of 4"):
            tpcomm.prepare(grpo(per_device_train_batch_size=6, gradient_accumulation_steps=1))
        with pytest.raises(ValueError, match="cast_lm_head_to_fp32"):
            tpcomm.prepare(grpo(cast_lm_head_to_fp32=True))
        sized = tpcomm.prepare(grpo(generation_batch_size=16)).args
        assert (sized.generation_batch_size, sized.steps_per_generation) == (16, 4)
        trainer = grpo()
        trainer.__class__ = trl.DistillationTrainer
        with pytest.raises(ValueError, match="DistillationTrainer has not been compared"):
            tpcomm.prepare(trainer)
        args = config_for("DPO", folder, precompute_ref_log_probs=True)
        with pytest.raises(tpcomm.MismatchError, match=r"tpcomm\.prepare\(args\)"):
            trainer_for("DPO", sharded(load("DPO", folder), comm, 2), args)

    launch(ranks, 2, body)
