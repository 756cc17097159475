"""Reading the Prometheus metrics of our services."""

from prometheus_client.parser import text_string_to_metric_families


def metric(text, name, *, default=None, **labels):
    """The sum of the samples of `name` that have these labels, in the text of a /metrics page.

    With no such sample the test fails, so that a misspelt name cannot pass for zero, unless there is a `default`.
    """
    values = [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    assert values or default is not None, f"there is no {name} with {labels} in:\n{text}"
    return sum(values) if values else default
