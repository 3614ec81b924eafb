"""`vllm serve` with the plug-in, whose engine is in another process than the server."""

import http.client
import json

import torch
from model_support import distance, logits_of, word_tokenizer
from vllm_rig import checkpoints
from vllm_rig.processes import ENGINE, Process, environment, free_port, require_vllm


def flags(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def post(port, path, body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    try:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return json.load(response)
    finally:
        connection.close()


def test_the_server_answers_a_completion(tmp_path, device):
    require_vllm()
    model = checkpoints.spread_global_scales(checkpoints.fixture("llama-modelopt", tmp_path))
    port = free_port()
    word_tokenizer().save_pretrained(model)
    options = ENGINE | {"skip_tokenizer_init": False, "enforce_eager": device == "cpu"}
    options |= {"host": "127.0.0.1", "port": port}
    arguments = ("vllm.entrypoints.cli.main", "serve", model, *flags(options))
    variables = environment(tmp_path, device) | {"NVFP4_GEMV_ACTIVATIONS": "16-bit"}
    server = Process(tmp_path / "server.log", variables, *arguments)
    try:
        server.wait_until(lambda: "Application startup complete" in server.log.read_text())
        request = {"prompt": "w5 w8 w13 w21", "max_tokens": 6, "temperature": 0, "logprobs": 128}
        (choice,) = post(port, "/v1/completions", request | {"ignore_eos": True})["choices"]
    finally:
        server.stop()
    line = "nvfp4_gemv serves 8 layers, with 16-bit activations: 2 qkv_proj, 2 o_proj, 2 gate_up_"
    assert server.log.read_text().count(line) == 1
    tokens = [5, 8, 13, 21, *(int(word[1:]) for word in choice["text"].split())]
    expected = logits_of(checkpoints.plain_model(model), torch.tensor([tokens]))[0, 3:-1]
    steps = [{k.strip(): v for k, v in x.items()} for x in choice["logprobs"]["top_logprobs"]]
    logprobs = torch.tensor([[step[f"w{token}"] for token in range(128)] for step in steps])
    assert logprobs.shape == expected.shape == (6, 128)
    assert distance(checkpoints.centred(logprobs), checkpoints.centred(expected)) < 0.03
