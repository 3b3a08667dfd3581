import json
import re
from collections import Counter, defaultdict

GPU_WORK = ("kernel", "memcpy", "memset")


class Tree:
    def __init__(self, run, slack_ns=0, is_whole=True):
        self.spans = run.spans().to_pylist()
        self.by_id = {span["span_id"]: span for span in self.spans}
        self.children = defaultdict(list)
        for span in self.spans:
            span["attributes"] = json.loads(span["attributes"])
            self.children[span["parent_id"]].append(span)
        assert len(self.by_id) == len(self.spans) == run.trace.spans
        assert not is_whole or (run.trace.dropped, run.trace.orphans) == (0, 0)
        assert set(Counter(root["trace_id"] for root in self.children[None]).values()) == {1}
        for span in self.spans:
            assert re.fullmatch(
                "[0-9a-f]{32} [0-9a-f]{16}", f"{span['trace_id']} {span['span_id']}"
            )
            if span["parent_id"]:
                parent = self.by_id[span["parent_id"]]
                assert parent["trace_id"] == span["trace_id"]
                if span["kind"] in GPU_WORK:
                    assert parent["kind"] == "launch"
                    continue
                assert parent["start_ns"] - slack_ns <= span["start_ns"] <= span["end_ns"]
                assert span["end_ns"] <= parent["end_ns"] + slack_ns

    def of_kind(self, kind):
        return [span for span in self.spans if span["kind"] == kind]

    def outline(self, span):
        below = [self.outline(c) for c in self.children[span["span_id"]] if c["kind"] != "gc"]
        return {span["name"]: below} if below else span["name"]

    def below(self, span):
        for child in self.children[span["span_id"]]:
            yield child
            yield from self.below(child)

    def parent(self, span):
        return self.by_id[span["parent_id"]]

    def ancestors(self, span):
        while span["parent_id"]:
            yield (span := self.parent(span))
