"""The report as JUnit XML. It holds a failure or an error exactly when the exit status is not 0."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from lidaraudit.report.compose import Report
from lidaraudit.report.document import Entry
from lidaraudit.report.text import Terminal
from lidaraudit.report.words import printable
from lidaraudit.results.audit import Status


def as_junit(report: Report) -> str:
    root = Element("testsuites", name=f"lidaraudit {report.command}")
    suites = {name: SubElement(root, "testsuite", name=name) for name in _suite_names(report)}
    run = SubElement(suites["lidaraudit"], "testcase", classname="lidaraudit", name=f"{report.command} ran to its end")
    if report.status in (Status.ERROR, Status.INTERRUPTED):
        SubElement(run, "error", message=printable(report.verdict[0]), type=report.label.lower())
    SubElement(run, "system-out").text = Terminal().report(report)
    for entry in report.entries:
        suites[entry.suite].append(_test_case(entry))
    for element in (root, *root):
        for total, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            element.set(total, str(sum(1 for _ in element.iter(tag))))
    indent(root)
    # ASCII survives any console's encoding, and GitHub's runner would obey a `##[` in its log.
    body = tostring(root, encoding="us-ascii").decode().replace("##[", "##&#91;")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _suite_names(report: Report) -> dict[str, None]:
    return dict.fromkeys(["lidaraudit", *(entry.suite for entry in report.entries)])


def _test_case(entry: Entry) -> Element:
    case = Element("testcase", classname=f"lidaraudit.{entry.suite}", name=printable(entry.name))
    message = printable(entry.message)
    if entry.path is not None:
        case.set("file", printable(entry.path))
    if entry.fails:
        SubElement(case, "failure", message=message, type=entry.level).text = message
    elif entry.level == "skipped":
        SubElement(case, "skipped", message=message)
    elif message:
        SubElement(case, "system-out").text = f"{entry.level}: {message}"
    return case
