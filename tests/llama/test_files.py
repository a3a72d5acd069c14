"""Finding a model's files: folders as people have them, and a hub on loopback."""

import hashlib
import json
import re
import shlex
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch
from huggingface_hub import close_session, constants
from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
from safetensors.torch import load_file, save_file

import tpcomm
from tests.llama.gguf_writer import write_gguf
from tests.llama.tiny import write_checkpoint, write_sentencepiece
from tpcomm.cli import failures
from tpcomm.llama import Llama, files

NAME, COMMIT = "harbour/tiny", "c0ffee" + "0" * 34
LOG_IN = "Access to this model is restricted. Please log in."


def pickle_weights(folder):
    weights = load_file(folder / "model.safetensors")
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return weights


def test_a_byte_level_tokenizer_labelled_as_llamas_keeps_its_spaces(tmp_path):
    settings = write_checkpoint(tmp_path) / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("PreTrainedTokenizer", "LlamaTokenizer"))
    tokenizer = files.read_tokenizer(tmp_path)
    ids = tokenizer.encode("low  water\n", add_special_tokens=False)
    assert len(ids) == 11 and tokenizer.decode(ids) == "low  water\n"


def test_a_folder_with_only_a_sentencepiece_model_loads(tmp_path, monkeypatch):
    import sentencepiece

    (write_checkpoint(tmp_path) / "tokenizer.json").unlink()
    write_sentencepiece(tmp_path)
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    ids = files.read_tokenizer(tmp_path).encode("the able boat é", add_special_tokens=False)
    assert ids == reference.encode("the able boat é")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(ImportError) as raised:
        files.read_tokenizer(tmp_path)
    assert "sentencepiece is not installed: pip install" in failures.explain(raised.value)


@pytest.mark.parametrize("text", ["version https://git-lfs", "{}", "[]", '{"added_tokens": []}'])
def test_a_damaged_tokenizer_is_named(tmp_path, text):
    (write_checkpoint(tmp_path) / "tokenizer.json").write_text(text)
    with pytest.raises(ValueError, match=f"the tokenizer in {tmp_path} cannot be read"):
        files.read_tokenizer(tmp_path)


@pytest.mark.parametrize("load", [Llama.from_pretrained, tpcomm.from_pretrained])
def test_a_runs_folder_or_checkpoint_is_told_from_its_model(ranks, tmp_path, load):
    write_checkpoint(tmp_path / "model")

    def body(comm):
        tpcomm.save(tmp_path / "step-1", torch.nn.Linear(2, 2))
        with pytest.raises(FileNotFoundError, match=re.escape(f"model in {tmp_path / 'model'}")):
            load(tmp_path)
        with pytest.raises(FileNotFoundError, match="checkpoint for tpcomm"):
            load(tmp_path / "step-1")

    ranks.run(1, body)


def test_fp8_blocks_are_128_wide_unless_the_config_says(tmp_path):
    values, scales = torch.randn(192, 192).to(torch.float8_e4m3fn), torch.rand(2, 2)
    write_checkpoint(tmp_path, quantization_config={"quant_method": "fp8"})
    save_file({"a.weight": values, "a.weight_scale_inv": scales}, tmp_path / "model.safetensors")
    expected = values.float() * torch.kron(scales, torch.ones(128, 128))[:192, :192]
    assert torch.equal(files.read_weights(tmp_path)["a.weight"].whole(), expected)


def test_pickled_weights_get_a_command_that_converts_them(tmp_path, monkeypatch):
    weights = pickle_weights(old := write_checkpoint(tmp_path / "old one"))
    with pytest.raises(FileNotFoundError, match=r"pytorch_model\.bin") as raised:
        files.read_weights(old)
    _, _, program, source, _ = shlex.split(re.search("`(.*)`", str(raised.value))[1])
    monkeypatch.setattr(sys, "argv", ["-c", source, str(tmp_path / "new")])
    exec(program, {})
    assert files.read_weights(tmp_path / "new").keys() == weights.keys()


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as a model. `server.refusals` are the answers that come first."""

    def do_GET(self):
        folder = self.server.folder
        paths = filter(Path.is_file, folder.rglob("*"))
        contents = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in contents.items()}
        route, headers = self.path.partition("?")[0], {}
        if self.server.refusals:
            (status, headers), body = self.server.refusals.pop(), b""
        elif "/resolve/" in route:
            name = unquote(route.partition("/resolve/")[2].partition("/")[2])
            status, body = (200, contents[name]) if name in contents else (404, b"")
            headers = {"ETag": ids[name]} if name in ids else {"X-Error-Code": "EntryNotFound"}
            headers["X-Repo-Commit"] = COMMIT
        elif "/tree/" in route:
            tree = [
                {"type": "file", "path": n, "size": len(contents[n]), "oid": ids[n]} for n in ids
            ]
            status, body = 200, json.dumps(tree).encode()
        else:
            model = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": n} for n in ids]}
            status, body = 200, json.dumps(model).encode()
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.refusals = write_checkpoint(tmp_path / "served"), []
        address = f"http://127.0.0.1:{server.server_port}"

        def connect(place, *arguments, create=socket.create_connection, **options):
            assert place == server.server_address, f"a request would go to {place}"
            return create(place, *arguments, **options)

        monkeypatch.setattr(socket, "create_connection", connect)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        close_session()  # one that is open may go through a proxy
        yield server
        close_session()
        server.shutdown()


def test_a_gated_model_keeps_the_hubs_advice(server):
    server.refusals = [(401, {"X-Error-Code": "GatedRepo", "X-Error-Message": LOG_IN})]
    with pytest.raises(OSError, match=f"^'{NAME}' is not a folder.*gated.*{LOG_IN}$"):
        files.find_folder(NAME)


def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_asks(server, monkeypatch):
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    server.refusals = [(429, {"RateLimit": '"resolvers";r=0;t=280'})] * 4
    assert "lm_head.weight" in files.read_weights(files.find_folder(NAME))
    assert max(pauses) >= 280


def test_transformers_models_come_from_a_hub_that_limits_the_rate(server, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    server.refusals = [(429, {"RateLimit": '"resolvers";r=0;t=280'})] * 4
    with tpcomm.init("shm", device="cpu") as comm:
        model = tpcomm.from_pretrained(NAME, comm=comm)
    expected = load_file(server.folder / "model.safetensors")["lm_head.weight"]
    assert torch.equal(model.lm_head.weight, expected) and not server.refusals


def test_offline_a_snapshot_may_lack_a_file_that_is_not_needed(server, monkeypatch):
    (server.folder / "tokenizer.model").write_text("transformers does not fetch this")
    folder = files.find_folder(NAME, weights=False)
    assert not (folder / "model.safetensors").exists()
    (files.find_folder(NAME) / "tokenizer.model").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(files.read_tokenizer(files.find_folder(NAME))) == 259
    (folder / "model.safetensors").unlink()
    with pytest.raises(OSError, match=r"model\.safetensors"):
        files.find_folder(NAME)


def test_a_hub_model_with_only_pickled_weights_says_how_to_convert(server):
    pickle_weights(server.folder)
    with tpcomm.init("shm", device="cpu") as comm:
        for load in Llama.from_pretrained, tpcomm.from_pretrained:
            with pytest.raises(FileNotFoundError, match=f"Convert them with .* {NAME} "):
                load(NAME, comm=comm)
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.bin"))


def test_the_shards_of_an_earlier_upload_lose_to_a_single_file(server):
    expected = load_file(server.folder / "model.safetensors")
    save_file({k: -v for k, v in expected.items()}, server.folder / "old.safetensors")
    index = {"weight_map": dict.fromkeys(expected, "old.safetensors")}
    (server.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    found = files.read_weights(files.find_folder(NAME))["lm_head.weight"]
    assert torch.equal(found.whole(), expected["lm_head.weight"])


def test_a_hub_model_in_several_files_loads_again_offline(server, tmp_path, monkeypatch):
    server.folder = write_checkpoint(tmp_path / "several", files=3)
    names = files.read_weights(server.folder).keys()
    assert files.read_weights(files.find_folder(NAME)).keys() == names
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert files.read_weights(files.find_folder(NAME)).keys() == names


def test_a_hub_model_brings_its_named_chat_templates(server):
    (templates := server.folder / "additional_chat_templates").mkdir()
    (templates / "tool_use.jinja").write_text("for tools")
    tokenizer = files.read_tokenizer(files.find_folder(NAME, weights=False))
    assert tokenizer.get_chat_template(tools=[{}]) == "for tools"


@pytest.mark.parametrize("rank", [0, 1])
def test_only_rank_0_shows_a_download(server, capsys, rank):
    enable_progress_bars()
    with files.bars_on_first(rank):
        files.find_folder(NAME)
    assert ("Fetching" in capsys.readouterr().err) == (rank == 0)
    assert not are_progress_bars_disabled()


def test_a_gguf_file_comes_from_the_hub_alone(server):
    write_gguf(server.folder, server.folder / "tiny.gguf")
    path = files.find_model(NAME, gguf_file="tiny.gguf")
    assert list(path.parent.iterdir()) == [path] and files.read_config(path).vocab_size == 259
