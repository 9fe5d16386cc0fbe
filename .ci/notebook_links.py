"""A MkDocs hook. MkDocs points links at the built pages only in Markdown files, and not in notebooks."""

import posixpath
import re

_LINK = re.compile(r'(?<=href=")[^":#]+\.(?:md|ipynb)')


def on_page_content(html, page, files, **_):
    def built(link):
        source = posixpath.normpath(posixpath.join(posixpath.dirname(page.file.src_uri), link[0]))
        return files.src_uris[source].url_relative_to(page.file)

    return _LINK.sub(built, html) if page.file.src_uri.endswith(".ipynb") else html
