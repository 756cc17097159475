"""The commands of a guide in docs/guides, so that a test types what a reader would."""

from markdown_it import MarkdownIt

from tests.harness import REPOSITORY


def read_commands(name):
    """By heading, each line of its `sh` blocks, and each line of its `console` blocks that has a prompt."""
    commands = {}
    tokens = _parse(name)
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = tokens[index + 1].content
        elif token.type == "fence" and token.info in ("sh", "console"):
            prompt = "$ " if token.info == "console" else ""
            lines = token.content.replace("\\\n", "").splitlines()
            commands.setdefault(heading, []).extend(
                line.removeprefix(prompt) for line in lines if line.startswith(prompt)
            )
    return commands


def read_block(name, language):
    """The text of its one block in that language."""
    (block,) = (token for token in _parse(name) if token.type == "fence" and token.info == language)
    return block.content


def _parse(name):
    return MarkdownIt().parse((REPOSITORY / "docs/guides" / name).read_text())
