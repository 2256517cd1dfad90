"""MindSpeed-LLM's example scripts, read and never run, and their flags at a size that trains on a CPU."""

import math
import re
from pathlib import Path
from typing import NamedTuple

_ENTRY = re.compile(r"\b((?:pretrain|posttrain)_\w+\.py)")
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export +)?(\w+)(\+?)=("(?:[^"\\]|\\.)*"|'[^']*'|\((?:[^()]|\([^()]*\))*\)|\S*)""", re.M | re.S
)


def parse(text):
    """Flags by name, without their dashes. A later one wins, and a switch has the value ""."""
    flags, name = {}, None
    for word in text.split():
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            flags[name := name.replace("_", "-")] = value
        elif name:
            flags[name] = f"{flags[name]} {word}".strip()
    return flags


def unparse(flags):
    return " ".join(f"--{name} {value}".strip() for name, value in sorted(flags.items()))


_SMALL = parse("""--num-layers 2 --hidden-size 64 --ffn-hidden-size 96 --num-attention-heads 4 --num-query-groups 2
    --kv-channels 16 --num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 24 --moe-intermediate-size 24
    --moe-shared-expert-intermediate-size 40 --q-lora-rank 48 --kv-lora-rank 20 --qk-head-dim 16 --v-head-dim 12
    --qk-pos-emb-head-dim 8 --moe-router-num-groups 1 --moe-router-group-topk 1 --index-n-heads 2 --index-head-dim 16
    --index-topk 4 --o-lora-rank 12 --o-groups 2 --lora-r 4 --recompute-num-layers 1 --num-zero-experts 2
    --linear-key-head-dim 8 --linear-value-head-dim 8 --linear-num-key-heads 2 --linear-num-value-heads 4
    --full-attention-interval 2 --n-hash-layers 1 --compress-ratios 4 8 4 --sliding-window-size 8
    --loss-chunk-size 16 --mamba-chunk-size 16 --pad-to-multiple-of 8""")
# The data, the files, the length and the layout of the run; and numbers that change no code path.
_OF_THE_JOB = """noop-layers num-layer-list num-layers-per-virtual-pipeline-stage pipeline-model-parallel-layout
    data-path split load save tokenizer-type tokenizer-name-or-path tokenizer-model vocab-size padded-vocab-size
    seq-length max-position-embeddings micro-batch-size global-batch-size train-iters lr min-lr lr-decay-style
    lr-warmup-iters lr-warmup-fraction lr-decay-iters distributed-backend enable-hf2mg-convert enable-mg2hf-convert
    model-type-hf hf-cfg-dir handler-name workers manual-gc manual-gc-interval sequence-parallel num-workers
    no-save-optim no-save-rng no-load-optim no-load-rng finetune log-interval save-interval eval-iters eval-interval
    tensorboard-dir exit-on-missing-checkpoint log-throughput distributed-timeout-minutes seed rotary-base
    norm-epsilon init-method-std initial-loss-scale adam-beta2 weight-decay make-vocab-size-divisible-by
    tokenizer-not-use-fast enable-thinking"""
_NO_STAND_IN = """use-ascend-coc coc-fused-kernel use-ascend-mc2 moe-permute-fusion use-fused-rotary-pos-emb
    use-fused-moe-token-permute-and-unpermute gemm-gradient-accumulation-fusion moe-alltoall-overlap-comm
    moe-zero-memory swap-attention use-cp-send-recv-overlap use-triton-mhc use-fused-mhc
    use-triton-gdn use-fused-lightning-indexer use-fused-lightning-indexer-loss use-sparse-flash-attn
    npu-deterministic"""
_NEED_MORE_RANKS = "moe-fb-overlap moe-tp-extend-ep schedules-method context-parallel-algo tp-2d tp-x tp-y"


class Example(NamedTuple):
    entry: str
    flags: dict

    def without_ascends_kernels(self):
        return {name: value for name, value in self.flags.items() if name not in _NO_STAND_IN.split()}

    def shrunk(self):
        """For one rank."""
        dropped = f"{_OF_THE_JOB} {_NO_STAND_IN} {_NEED_MORE_RANKS}".split()
        flags = {name: _SMALL.get(name, value) for name, value in self.flags.items() if name not in dropped}
        flags = {name: value for name, value in flags.items() if not name.endswith("parallel-size")}
        if int(flags.get("first-k-dense-replace", 0)) > 1:
            flags["first-k-dense-replace"] = 1
        if "multi-latent-attention" in flags and "num-query-groups" in flags:
            flags["num-query-groups"] = flags["num-attention-heads"]
        if "multi-latent-attention" in flags and "kv-channels" in flags:
            flags["kv-channels"] = flags["qk-pos-emb-head-dim"]
        if "stage" in flags and "mtp-num-layers" in flags:  # all that the host's MTP loss can take there
            flags["micro-batch-size"] = 1
        for name in {"long-factor", "short-factor"} & flags.keys():  # one for each rotary frequency
            flags[name] = ",".join(flags[name].split(",")[:8])
        return unparse(flags)


def read(path):
    """None if the script starts no training."""
    text, values = re.sub(r"(^|\s)#.*", r"\1", path.read_text(errors="replace"), flags=re.M), {}

    text = re.sub(r'(--[\w-]+ +)"([\d,]+)"', r"\1\2", text)  # quotes within quotes, which the shell removes

    def product(match):
        return str(math.prod(int(values[name]) for name in match.groups()))

    def expand(words):
        words = re.sub(r"\$\(\((TP)\*(CP)\)\)", product, words)
        words = re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", words)
        return re.sub(r"\$\{(\w+)(?:\[[@*]\])?\}|\$(\w+)", lambda match: values.get(match[1] or match[2], ""), words)

    for name, appends, value in _ASSIGNMENT.findall(text):
        value = expand(value[1:-1] if value[:1] in ("'", '"', "(") else value).replace("\\\n", " ").replace("\n", " ")
        values[name] = f"{values.get(name, '')} {value}" if appends else value
    lines = [expand(line) for line in _ASSIGNMENT.sub("", text).replace("\\\n", " ").splitlines()]
    for line in filter(_ENTRY.search, [*lines, *values.values()]):
        _, entry, rest = _ENTRY.split(line, maxsplit=1)
        return Example(entry, parse(re.sub(r"""[\\"']""", " ", re.split(r"\||2>&1", rest)[0])))
    return None


def examples(checkout):
    paths = sorted(Path(checkout, "examples/mcore").rglob("*.sh"))
    return {path.stem: example for path in paths if (example := read(path))}
