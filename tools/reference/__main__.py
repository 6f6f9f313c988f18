from tools.reference.pages import DOCS, current_files

for name, text in current_files().items():
    (DOCS / name).write_text(text, "utf-8", newline="\n")
