from auditbot.config import load_config
from auditbot.records.explanations import KernelTime
from auditbot.records.findings import Evidence, Finding
from auditbot.records.issues import Issue
from auditbot.triage.matcher import Matcher

CONFIG = load_config()

OP = "kornia.losses.edge_loss"
KERNEL = KernelTime(kernel="aten::cummax", frame=None, order=0, calls=1, device_s=1.0, cpu_s=0.1)
SLOW_KERNEL = Finding(
    id="slow",
    kind="slow-path",
    owner="library",
    device="mps",
    subjects=(OP,),
    aten_op=KERNEL.kernel,
    evidence=Evidence(op=OP, placement="function", shape="1024x1024", kernel=KERNEL),
)


def match(body):
    issue = Issue(repository="kornia/kornia", number=1, title="edge_loss is slow on MPS", body=body)
    return Matcher([issue], CONFIG, "kornia").match(SLOW_KERNEL)


def test_a_report_of_launches_may_not_cover_a_slow_kernel():
    found = match("It is launch-bound: a Python loop makes many tiny calls.")
    assert found.kind == "possible"
    assert found.reason.endswith("(but not of the kernel that holds the time)")


def test_a_report_that_names_the_kernel_does():
    assert match("A Python loop calls torch.cummax, which takes all the time.").kind == "duplicate"
