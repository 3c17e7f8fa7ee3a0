"use strict";
// Without scripts, as in some CI artifact viewers, the controls stay hidden and every finding is listed.
const panel = document.getElementById("findings");
if (panel) {
  const [search, severity, check, shown] = ["search", "severity", "check", "shown"].map((id) =>
    document.getElementById(id),
  );
  const rows = [...panel.querySelectorAll(".finding")].map((row) => [row, row.textContent.toLowerCase()]);

  const apply = () => {
    const wanted = search.value.trim().toLowerCase();
    let count = 0;
    for (const [row, text] of rows) {
      const matches =
        text.includes(wanted) &&
        ["", row.dataset.severity].includes(severity.value) &&
        ["", row.dataset.check].includes(check.value);
      if (row.hidden === matches) row.hidden = !matches;
      count += matches;
    }
    shown.value = `${count.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
  };

  panel.querySelector(".filters").hidden = false;
  panel.addEventListener("input", apply);
  document.querySelector(".maps")?.addEventListener("click", (event) => {
    if (!event.target.dataset.path) return;
    search.value = event.target.dataset.path;
    severity.value = check.value = "";
    apply();
    panel.scrollIntoView({ block: "nearest" });
  });
  apply();
}
