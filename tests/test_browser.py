import shutil

import pytest

from lab import CHROMIUM, jupyter_page, run_all_cells
from workbench import course


@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH; on Debian, apt-get install chromium")
def test_a_widget_redraws_in_jupyterlab(tmp_path):
    shutil.copy(course.material("notebooks") / "01_embeddings.ipynb", tmp_path)
    with jupyter_page(tmp_path, "01_embeddings.ipynb", height=6000) as page:
        run_all_cells(page)
        drawing = page.locator(".widget-html img")
        before = drawing.get_attribute("src")
        page.locator(".noUi-handle").press("ArrowRight")
        page.wait_for_function("old => document.querySelector('.widget-html img').src !== old", arg=before)
        page.get_by_role("button", name="max", exact=True).click()
        page.locator(".widget-html img[alt^='max pooling']").wait_for()
        assert page.locator("[data-mime-type='application/vnd.jupyter.error']").count() == 0
