import nbformat
import pytest

from lab import CHROMIUM, jupyter_page, run_all_cells
from workbench.course import material


@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH; on Debian, apt-get install chromium")
def test_a_widget_redraws_in_jupyterlab(tmp_path):
    notebook = nbformat.read(material("notebooks") / "01_embeddings.ipynb", as_version=4)
    prices = 'wb.views.show_table(pd.DataFrame({"text": ["from $5 to $6"]}), "between $7 and $8")'
    notebook.cells.insert(2, nbformat.v4.new_code_cell(prices))
    nbformat.write(notebook, tmp_path / "01_embeddings.ipynb")
    with jupyter_page(tmp_path, "01_embeddings.ipynb", height=6000) as page:
        stranger = page.context.browser.new_context().request
        assert stranger.get(page.url.partition("/lab")[0] + "/api/contents").status == 403
        run_all_cells(page)
        drawing = page.locator(".widget-html img")
        before = drawing.get_attribute("src")
        page.locator(".noUi-handle").press("ArrowRight")
        page.wait_for_function("old => document.querySelector('.widget-html img').src !== old", arg=before)
        page.get_by_role("button", name="max", exact=True).click()
        page.locator(".widget-html img[alt^='max pooling']").wait_for()
        page.locator(".widget-textarea textarea").fill("")
        page.locator(".widget-html [role=alert]", has_text="Type 1 to 16 sentences").wait_for()
        shown = page.locator(".jp-OutputArea-output").first.inner_text()
        assert "from $5 to $6" in shown and "between $7 and $8" in shown
        assert page.locator("[data-mime-type='application/vnd.jupyter.error']").count() == 0
