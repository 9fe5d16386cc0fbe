from . import DOCS, with_fresh_tables

for page in sorted(DOCS.glob("*.md")):
    if (text := with_fresh_tables(page)) != page.read_text(encoding="utf-8"):
        page.write_text(text, encoding="utf-8")
        print(f"Rewrote {page}")
