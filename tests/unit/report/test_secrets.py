import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.privacy.secrets import Scrubber, scrub_command, scrub_environment, scrub_text

SECRET = "Zq7Xw9Lk2Mv4Tb8Rn6Hc3Jd5Fg1Ps0YaUe"
LABELLED = [
    "HF_TOKEN={}", "export WANDB_API_KEY='{}'", "AWS_SECRET_ACCESS_KEY = {}", "db.password: {}", "PGPASSWORD={}",
    "DB_PASS={}", "OPENAI_KEY={}", '{{"apiKey": "{}", "lr": 1}}', '"{{\\"token\\": \\"{}\\"}}"', "hub_token='{}')",
    "os.environ['HF_TOKEN'] = '{}'", "--token {}", "--hf-token={}", "['--password', '{}']", "use_auth_token={},",
    "Authorization: Bearer {}", "'authorization': 'Basic {}'", "X-Api-Key: {}", "Cookie: a=b; session={}",
    "https://me:{}@example.org/x", "https://{}@github.com/a/b.git", "postgres://me:a/{}@db:5432/x", "redis://:{}@db",
    "https://b.s3.amazonaws.com/k?X-Amz-Signature={}&a=1", "https://a.blob.core.windows.net/c?sv=1&sig={}",
    "https://x.org/?a=1&access_token={}", "https://hooks.slack.com/services/T0/B0/{}", "slack://{}/b/c", "ntfy://{}",
    "https://discord.com/api/webhooks/12/{}", "AccountName=a;AccountKey={}==;", "wandb login {}", "curl -u me:{} x",
    "docker login -u me -p {} nvcr.io", "\x1b[1mtoken\x1b[0m=\x1b[32m{}\x1b[0m", "--notify https://example.org/{}",
    "-----BEGIN OPENSSH PRIVATE KEY-----\n{}\nabc==\n-----END OPENSSH PRIVATE KEY-----",
    "-----BEGIN PRIVATE KEY-----\n{}", "SENTRY_DSN={}", "GITHUB_PAT={}", "MYSQL_PWD={}", "jwt={}", "creds: {}",
    "CONNECTION_STRING={}", "WEBHOOK_URL={}", "sshpass -p {}",
]  # fmt: skip
BARE = ["hf_{}", "ghp_{}", "github_pat_{}", "glpat-{}", "sk-proj-{}", "xoxb-1-{}", "eyJhbGciOiJI.{}.abc", "a\\nhf_{}"]
HARMLESS = [
    "tokenizer=gpt2 max_tokens=512 --max-new-tokens 64 TOKENIZERS_PARALLELISM=false", "eos_token='</s>' pad_token_id=0",
    "ms/token: 12.5 tokens/s: 4000 loss_per_token=0.31", "forward pass: 0.3s", "KeyError: 'state_dict' key=weight",
    "token=None use_auth_token=True", "--token_file /run/x", "PWD=/a/b SSH_AUTH_SOCK=/tmp/a", "HF_TOKEN=$HF_TOKEN",
    "tcp://10.0.0.1:29500 env:// s3://bucket/key https://huggingface.co:443/a/b@main", "c10::Error at::Tensor",
    "task-specific-head-of-the-model", "hf_hub_download(repo)", "EOS_TOKEN_ID=eos", "commit " + "3f" * 20,
]  # fmt: skip


@pytest.mark.parametrize("form", LABELLED + BARE)
def test_a_secret_goes_and_the_lines_around_it_stay(form):
    text = f"step 1\n{form.format(SECRET)}\n: step 2"
    scrubbed = scrub_text(text)
    assert SECRET[4:20] not in scrubbed
    assert scrubbed.startswith("step 1\n")
    assert scrubbed.endswith(": step 2")
    assert scrubbed.count("\n") == text.count("\n")
    assert scrub_text(scrubbed) == scrubbed


@pytest.mark.parametrize("text", HARMLESS)
def test_what_only_resembles_one_stays(text):
    assert scrub_text(text) == text


def test_an_argument_goes_whole_and_wherever_else_it_stands():
    command = ["train.py", "--password", "a b", "wandb.api_key=c d", "--token", SECRET, f"x{SECRET}", "--lr", "3"]
    expected = ["train.py", "--password", "***", "wandb.api_key=***", "--token", "***", "x***", "--lr", "3"]
    assert scrub_command(command) == expected


def test_the_value_of_a_secret_variable_goes_wherever_it_stands(monkeypatch):
    environment = {"MY_SECRET": SECRET, "ARGS": f"-x {SECRET}", "DB_PASSWORD": "1234", "NCCL_DEBUG": "INFO"}
    assert scrub_environment(environment) == {**environment, "MY_SECRET": "***", "ARGS": "-x ***", "DB_PASSWORD": "***"}
    monkeypatch.setenv("MY_SECRET", SECRET)
    assert scrub_text(f"401 for {SECRET}.") == "401 for ***."


def test_a_password_that_is_a_plain_word_does_not_eat_the_log():
    assert Scrubber({"DB_PASSWORD": "training"}).text("training: password=training") == "training: password=***"


@given(st.lists(st.sampled_from([*LABELLED, *BARE, *HARMLESS, '"', "'", "=", "://", "@", "\\", "\r"]), max_size=8))
def test_no_neighbour_shields_a_secret(forms):
    text = " \n".join(form.format(SECRET) for form in forms)
    assert SECRET not in scrub_text(text)
    assert scrub_text(text).count("\n") == text.count("\n")
