"""Finds rows and pages for the nodes of a draft, and keeps the pages of the accepted branch."""

from collections.abc import Sequence as Items
from itertools import islice

from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.scheduler.draft_tree import Branch, DraftNode, confirmed_nodes
from tokenmill.scheduler.groups import Group
from tokenmill.scheduler.sequence import BlockTable
from tokenmill.scheduler.step_plan import StepPlan, Work


def add_node(
    groups: Items[Group], plan: StepPlan, work: Work, parent: DraftNode, token: int
) -> DraftNode | None:
    """Add a guessed token to a work's draft. Without room it returns None, and pre-empts nobody."""
    if not plan.spare_rows:
        return None
    position, branch = parent.position + 1, parent.branch
    if any(node.parent is parent for node in work.draft):
        shared = position // PAGE_TOKENS
        branch = Branch(position, [BlockTable(table.pages[:shared]) for table in branch.tables])
        row = len(work.draft)
    else:
        row = 0 if parent.parent is None else work.draft.index(parent) + 1
    tables = zip(groups, branch.tables, strict=True)
    if not all(group.reserve(work.sequence, table, position + 1) for group, table in tables):
        return None
    node = DraftNode(work.sequence, token, position, parent, branch)
    work.draft.insert(row, node)
    plan.spare_rows -= 1
    return node


def settle_draft(groups: Items[Group], work: Work, confirmed: int) -> None:
    """Give the sequence the pages that hold its `confirmed` nodes, and free the other branches'.

    Call it after every step that may have had a draft, before those nodes are committed.
    """
    path = list(islice(confirmed_nodes(work.draft), confirmed))
    for index, group in enumerate(groups):
        if path:
            group.confirm(work.sequence, path[-1].branch.tables[index], confirmed)
        group.release_scratch(work.sequence)
