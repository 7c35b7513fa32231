import pytest

from lab import CHROMIUM, jupyter_page, run_all_cells


@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH; on Debian, apt-get install chromium")
def test_a_widget_redraws_in_jupyterlab(tmp_path):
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
        assert page.locator("[data-mime-type='application/vnd.jupyter.error']").count() == 0
