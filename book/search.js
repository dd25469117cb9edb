// Sphinx quotes a page's source text in its results, where an equation is still LaTeX.
document.addEventListener("DOMContentLoaded", () => {
  if (typeof Search === "undefined") return;
  const htmlToText = Search.htmlToText;
  Search.htmlToText = (html, anchor) => {
    const page = new DOMParser().parseFromString(html, "text/html");
    for (const equation of page.querySelectorAll(".math")) equation.replaceWith("…");
    return htmlToText(page.documentElement.outerHTML, anchor);
  };
});
