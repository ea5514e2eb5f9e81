"""Labels, separators and wrappers in every combination, and the lines that a diagnosis needs."""

import cProfile
import itertools
import json
import random
import string
import uuid
from importlib import resources

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.privacy.secrets import Scrubber
from stallwart.util.text import shorten

LETTERS_AND_DIGITS = string.ascii_letters + string.digits


def made_up(seed):
    """Return a key of each common build."""
    generator = random.Random(seed)

    def word(alphabet, length):
        return "".join(generator.choices(alphabet, k=length))

    return [
        word("0123456789abcdef", 40), word(LETTERS_AND_DIGITS, 25), word(LETTERS_AND_DIGITS + "-_", 42) + "x",
        "A" + word(LETTERS_AND_DIGITS + "+/", 42) + "=", str(uuid.UUID(int=generator.getrandbits(128))),
    ]  # fmt: skip


def scrubbed(text):
    return Scrubber({}).text(text)


def leaks(secret, text):
    return any(secret[start : start + 8] in text for start in range(max(1, len(secret) - 7)))


LABELS = [
    "api_key", "WANDB_API_KEY", "hf_token", "HF_TOKEN", "hub-token", "password", "db.password", "clientSecret",
    "aws_secret_access_key", "API key", "Access Token", "token", "key", "comet_key", "credentials", "X-Auth-Token",
]  # fmt: skip
FIRM = [
    "{l}={v}", "{l} = '{v}'", '{l}: "{v}"', "{l}: {v}", "{l} := {v}", "{l} => {v}", "{l} -> {v}", "{l}: str = '{v}'",
    "  {l} " + "." * 40 + " {v}", "{l}......{v}", "│ {l} │ {v} │", "┃ {l}" + " " * 40 + "┃ {v} ┃", "| {l} | {v} |",
    "| `{l}` | `{v}` |", "**{l}**: {v}", "('{l}', '{v}')", '["{l}", "{v}"]', "{{'{l}': '{v}', 'lr': 1}}",
    "Namespace(lr=1, {l}='{v}')", 'os.environ["{l}"] = "{v}"', 'os.environ.setdefault("{l}", "{v}")',
    "os.putenv('{l}', '{v}')", '{{"name": "{l}", "value": "{v}"}}', "- name: {l}\n  value: {v}", "<{l}>{v}</{l}>",
    "{{\n  'name': '{l}',\n  'value': '{v}'\n}}", "{l}:\n  desc: null\n  value: {v}", 'declare -x {l}="{v}"',
    "{l}:\n    {v}", "{l}: >-\n  {v}", "{l}\t{v}", "{l}      {v}", "Using {l} {v} now", "your {l} is {v}.",
    "{l} set to '{v}'", "\x1b[1m{l}\x1b[0m: \x1b[32m'{v}'\x1b[0m", "│ │ {l} = '{v}' │ │", "f({l}=b'{v}')",
]  # fmt: skip
WRAPPERS = [
    lambda text: text,
    lambda text: "\n".join(f"[rank{10}]: {line}" for line in text.split("\n")),
    lambda text: "\n".join(f"2026-01-02 03:04:05,{n:03} INFO train: {line}" for n, line in enumerate(text.split("\n"))),
    lambda text: "\n".join(f" 3: {line}\r" for line in text.split("\n")),
    lambda text: f"RuntimeError: bad config: {text}" if "\n" not in text else text,
    lambda text: json.dumps({"message": text}, ensure_ascii=False),
    lambda text: f"ValueError({text!r})",
]
FORMS = [
    'wandb.login(key="{}")', 'wandb.login(anonymous="never", key="{}")', 'wandb.login(\n    key="{}",\n)',
    'login("{}")', "huggingface_hub.login(\n    '{}'\n)", 'requests.get(url, auth=("ann", "{}"))',
    "HTTPBasicAuth('a', '{}')", "HfFolder.save_token('{}')", "api_key=SecretStr('{}')",
    "os.getenv('HF_TOKEN', default='{}')", "+ wandb login --relogin --host https://a.example {}",
    "+ huggingface-cli login --token {}", "hf auth login {}", "+ aws configure set aws_secret_access_key {}",
    "docker login nvcr.io -u '$oauthtoken' -p '{}'", "Command '['docker', 'login', '-p', '{}']' returned 1",
    "curl -sSu me:{} x", "curl -H 'X-Api-Key: {}' x", "curl -H 'Authorization: Token {}'", "setenv HF_TOKEN {}",
    "set -gx HF_TOKEN {}", "ENV HF_TOKEN {}", "sshpass -p'{}' ssh", "+ echo {} | docker login --password-stdin",
    "echo {} > ~/.cache/huggingface/token", "mysql -u a -p{}", "redis-cli -h a -a {}",
    "mc alias set a https://a.example me {}", "machine a.example login me password {}",
    "machine a.example\n  login me\n  password {}", "Set-Cookie: id={}; Path=/", "cookies={{'sid': '{}'}}",
    "Server=a;Uid=me;Pwd={};Port=1", "host=a user=me password={} dbname=x", "logged in with token {}",
    "Incorrect API key provided: {}. See", "API key for ann, as stored: {}", "{} is not a valid API key",
    "Using {} as the token", '{{"value": "{}", "name": "HF_TOKEN"}}', "Password for 'https://a.example': {}",
    "secrets:\n  wandb: abc\n  comet: {}", "api_keys = ['a', '{}']", "--key {}", "--wandb-key={}", "TOKEN_FOR_CI={}",
    "| user | api_key |\n|---|---|\n| ann | {} |", "Access key ID,Secret access key\nabc,{}", "next=%2Fa%3Ftoken%3D{}",
    "│ api_key =       │\n│ '{}' │", "python a.py \\\n  --hf_token \\\n  {}", "{}\n-----END RSA PRIVATE KEY-----",
    "Logging in to W&B with {}", "me:{}@git.example.org/repo", 'comet_ml.Experiment("{}", project_name="x")',
    "kubectl create secret generic a --from-literal=b={}", "Stored key: {}", "Your new token for the hub is {}",
    "https://a.example/v1/token/{}/verify",
]  # fmt: skip
HASH = "3f9a1c07" * 5
GPU = "GPU-8f6e1c52-9d3b-4a70-b1e4-27c5d90a6f13"
HARMLESS = [
    "tokens_per_sec ........ 41234.5", "│ eos_token │ <|endoftext|> │", "| max_tokens | 512 |",
    "('pad_token', '[PAD]')", "  tokenizer_type .................. GPT2BPETokenizer",
    "  hf_token ........................ None", "| token | count |", "sorted(xs, key=lambda x: x[0])",
    "KeyError: 'loss'", "KeyError: 'HF_TOKEN'", f"KeyError: '{HASH}'", "eos token: </s>",
    'Missing key(s) in state_dict: "model.layers.0.self_attn.q_proj.weight", "lm_head.weight".', "key: encoder.layer12",
    f"Using token from the cache, at commit {HASH}", f"token=None revision={HASH}", f"rank 3 token buffer on {GPU}",
    f"fx graph cache miss for key {HASH}", f"cache_key={HASH}", f"store key {HASH} timed out", f"| key | {GPU} |",
    "wait timeout after 60000ms, keys: /default_pg/0//cuda//0",
    "retrieving ncclUniqueId via c10d key-value store by key '0'",
    f"token embeddings from /data/hub/snapshots/{HASH}/model.bin", "Token is valid (permission: write).",
    "Your token has been saved to /home/ann/.cache/huggingface/token", "Invalid token: it has expired",
    "password authentication failed for user ann", "GOOGLE_APPLICATION_CREDENTIALS=/etc/keys/service.json",
    "login(token=args.hf_token)", "login(token=hf_token)", 'wandb.login(key=os.environ["WANDB_API_KEY"])',
    "columns: ['token', 'label', 'mask']", "required: ['HF_TOKEN', 'WANDB_API_KEY']", "google-auth==2.29.0",
    "Token indices sequence length is longer than the maximum (2049 > 1024)", "next token 128009",
    "key_padding_mask=None", "tokenizer: meta-llama/Llama-3.1-8B-Instruct",
    "You need a token for meta-llama/Llama-3.1-8B-Instruct",
    "- name: HF_TOKEN\n  valueFrom:\n    secretKeyRef:\n      name: hub\n      key: token", "num_key_value_heads=8",
    "- name: HF_TOKEN\n- name: NCCL_DEBUG\n  value: INFO", "ssh login01 -p 2222", "mkdir -p out",
    "tcp://[::1]:29500...", f"Enter your token:\ncommit {HASH}", "backward pass: 120.5ms",
    "wandb: Currently logged in. Use `wandb login --relogin`",
    "def login(self, token: str, key: Optional[str] = None):",
]  # fmt: skip


@settings(max_examples=1500)
@given(*map(st.sampled_from, (LABELS, FIRM, WRAPPERS, made_up(0) + made_up(1))))
def test_any_label_with_any_separator_in_any_wrapper(label, form, wrap, secret):
    text = f"step 1\n{wrap(form.format(l=label, v=secret))}\nstep 2"
    result = scrubbed(text)
    assert not leaks(secret, result)
    assert (result[:7], result[-7:], result.count("\n")) == ("step 1\n", "\nstep 2", text.count("\n"))
    assert scrubbed(result) == result


@pytest.mark.parametrize("form", FIRM)
def test_a_password_need_not_look_random(form):
    for label, secret in itertools.product(
        ("db_password", "API_KEY"), ("hunter" + "22", "Tr0ub4" + "dor&3", "p@ss" + "w!rd")
    ):
        assert secret not in scrubbed(form.format(l=label, v=secret))


@pytest.mark.parametrize("form", FORMS)
def test_calls_commands_and_prose(form):
    for secret in made_up(form)[:2] if "PRIVATE" in form else made_up(form):
        assert not leaks(secret, scrubbed(form.format(secret))), secret


@pytest.mark.parametrize("text", HARMLESS)
def test_what_a_diagnosis_needs_stays(text):
    for wrap in WRAPPERS:
        assert scrubbed(wrap(text)) == wrap(text)


def test_our_own_advice_and_the_lines_that_rules_match_stay():
    causes = (resources.files("stallwart") / "diagnose/knowledge/causes.toml").read_text("utf-8")
    samples = [sample for rule in built_in_knowledge().rules.values() for sample in rule.samples]
    assert [text for text in (*causes.splitlines(), *samples) if "***" in scrubbed(text.replace("***", ""))] == []


@pytest.mark.parametrize(
    "form", ["│ api_key = '{}│\n│ {}'     │", "│ api_key │ {} │\n│         │ {}   │\n│ lr      │ 3 │"]
)
def test_a_value_that_a_box_has_folded(form):
    secret = made_up(form)[0]
    result = scrubbed(form.format(secret[:28], secret[28:]))
    assert not leaks(secret, result)
    assert ("lr      │ 3" in result) == ("lr" in form)


@pytest.mark.parametrize("form", ["401 for {}", "hf_token={}", "https://me:{}@a.example/x", "hf_{}", "wandb login {}"])
def test_nothing_is_left_of_a_secret_that_was_shortened_first(form):
    secret = made_up(form)[1]
    scrubber = Scrubber({"MY_TOKEN": secret} if "401" in form else {})
    text = form.format(secret)
    assert [most for most in range(4, len(text)) if secret[:6] in scrubber.text(shorten(text, most))] == []


def test_a_known_value_goes_in_any_spelling():
    secret = 'a/b"c ' + made_up(0)[1]
    text = f"{json.dumps(secret)} a%2Fb%22c%20{secret[6:]} pw{'9' * 6}"
    assert Scrubber({"PASSWORD": secret, "https_proxy": f"http://me:pw{'9' * 6}@proxy:1"}).text(text) == '"***" *** ***'


def test_a_secret_in_one_argument_costs_no_other():
    secret = made_up(0)[0]
    command = ["curl", "-H", f"Authorization: Bearer {secret}", "--lr", "3", "wandb", "login", secret[::-1]]
    assert Scrubber({}).command(command) == ["curl", "-H", "Authorization: ***", "--lr", "3", "wandb", "login", "***"]


@given(
    st.lists(st.sampled_from([*LABELS, *"\"'\\\n\r =:|│(,<\x1b\udcffİ", "...", "://", "@", "value", HASH]), max_size=30)
)
def test_any_text_keeps_its_lines(parts):
    text = "".join(parts)
    assert Scrubber({}).lines(text, learn=True).count("\n") == text.count("\n")


@pytest.mark.parametrize("form", ["a key, and then key {}", "[0] api_key:\n[0]   desc: null\n[0]   value: {}\n"])
def test_a_harmless_twin_shields_no_secret(form):
    secret = made_up(form)[0]
    assert secret not in scrubbed(form.format("null") * 3 + " " + form.format(secret))


def test_the_work_grows_no_faster_than_the_text():
    """Calls are counted, since time is not to be trusted in a test. `benchmarks/report.py` times the patterns."""

    def calls(text):
        with cProfile.Profile() as profile:
            scrubbed(text)
        return sum(entry.callcount for entry in profile.getstats())

    for part in (
        "token {} ",
        "|token|{}",
        "key={}=",
        "secret:\n {} ",
        "'token','3f9a1c073f9a{}',",
        "│ token = a{:09} │\n",
    ):
        scrubbed(part.format(1))  # compiles the patterns
        small, large = (calls("".join(map(part.format, range(count)))) for count in (150, 600))
        assert large < 5 * small, part
