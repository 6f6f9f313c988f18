"""Runs the parser of replies on pieces of text."""

from tokenmill.text.reply_parser import ReplyParser


class Record:
    def __init__(self):
        self.thoughts, self.text, self.calls = "", "", []

    def reasoning(self, text):
        self.thoughts += text

    def content(self, text):
        self.text += text

    def start_call(self, name):
        self.calls.append([name, ""])

    def arguments(self, text):
        self.calls[-1][1] += text


def parse(form, pieces):
    record = Record()
    parser = ReplyParser(form, record)
    for piece in pieces:
        parser.add(piece)
    parser.finish()
    return record.thoughts, record.text, record.calls
