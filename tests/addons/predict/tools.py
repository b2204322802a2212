"""What doccano 1.8 and Label Studio 1.23 do with an import file, and what they export."""

import json
from xml.etree import ElementTree

import pandas as pd


def as_in_a_browser(text, start, end):
    return text.encode("utf-16-le")[2 * start : 2 * end].decode("utf-16-le")


class Doccano:
    """Imported labels become ordinary annotations. All other keys are kept as metadata, and exported again."""

    def __init__(self, path, columns):
        frame = pd.DataFrame(map(json.loads, path.read_text().splitlines()))
        self.labels = frame[columns].to_dict("records")
        self.meta = frame.drop(columns=columns).to_dict("records")
        self.texts = [row.pop("text") for row in self.meta]
        assert all(self.texts) and not any(row.keys() & {"filename", "upload_name"} for row in self.meta)
        json.dumps(self.meta, allow_nan=False)  # its database takes no NaN
        self.approved = set()

    def approve(self, row, **corrections):
        self.labels[row] |= corrections
        self.approved.add(row)

    def export(self, path, only_approved):
        rows = [
            {"id": 100 + at, "data": text, **self.meta[at], **self.labels[at], "Comments": []}
            for at, text in enumerate(self.texts)
            if at in self.approved or not only_approved
        ]
        frame = pd.DataFrame(rows).rename(columns={"data": "text"})
        if path.suffix == ".csv":
            frame.assign(label=frame["label"].str.join("#"), Comments="").to_csv(path, index=False)
        else:
            frame.to_json(path, orient="records", lines=True, force_ascii=False)
        return path


class LabelStudio:
    """It checks the predictions against the labelling config, and gives each task a new id."""

    def __init__(self, path):
        view = ElementTree.parse(path.with_suffix(".config.xml")).getroot()
        controls = {tag.get("name"): tag for tag in view}
        self.tasks = json.loads(path.read_text())
        for number, task in enumerate(self.tasks):
            assert all(isinstance(task["data"][tag.get("value")[1:]], str) for tag in view.iter("Text"))
            task |= {"id": 100 + number, "annotations": [], "drafts": []}
            for result in self.suggested(number):
                control = controls[result.get("from_name")]
                assert control.tag.lower().startswith(result["type"]) and control.get("toName") == result.get("to_name")
                labels = result["labels"] if result["type"] == "relation" else result["value"][result["type"]]
                assert set(labels) <= {option.get("value") for option in control}

    def suggested(self, row):
        return json.loads(
            json.dumps([each for one in self.tasks[row].get("predictions", ()) for each in one["result"]])
        )

    def submit(self, row, result, skip=False):
        annotation = {"id": row, "completed_by": 1, "result": result, "was_cancelled": skip}
        self.tasks[row]["annotations"].append(annotation)

    def export(self, path, minimal=False):
        records = [row for task in self.tasks for row in self._flat(task)] if minimal else self.tasks
        if path.suffix == ".csv":
            frame = pd.DataFrame(records).map(lambda cell: json.dumps(cell) if isinstance(cell, list | dict) else cell)
            frame.to_csv(path, index=False)
        else:
            path.write_text(json.dumps(records))
        return path

    def _flat(self, task):
        if not task["annotations"]:
            yield task["data"] | {"id": task["id"], "annotator": None, "annotation_id": None}
        for annotation in (each for each in task["annotations"] if not each["was_cancelled"]):
            row = task["data"] | {"id": task["id"], "annotator": 1, "annotation_id": annotation["id"]}
            for result in annotation["result"]:
                if result["type"] == "labels":
                    row.setdefault(result["from_name"], []).append(result["value"])
                elif result["type"] == "choices":
                    choices = result["value"]["choices"]
                    row[result["from_name"]] = choices[0] if len(choices) == 1 else result["value"]
            yield row
