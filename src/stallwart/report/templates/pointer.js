// Shows the values under the pointer. The page is complete without it.
for (const plot of document.querySelectorAll(".plot")) {
  const overlay = plot.querySelector(".overlay"), pointer = plot.querySelector(".pointer");
  const start = Number(plot.dataset.start), end = Number(plot.dataset.end), stalls = JSON.parse(plot.dataset.stalls);
  const curves = [...plot.querySelectorAll(".curve")].map(({dataset}) => ({...dataset, values: JSON.parse(dataset.values)}));
  const length = seconds => seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  plot.addEventListener("pointerleave", () => { pointer.hidden = true; });
  plot.addEventListener("pointermove", event => {
    const box = overlay.getBoundingClientRect(), share = (event.clientX - box.left) / box.width;
    pointer.hidden = share < 0 || share >= 1;
    if (pointer.hidden) return;
    const column = Math.floor(share * stalls.length);
    const lines = [new Date(1000 * (start + share * (end - start))).toISOString().slice(0, 19).replace("T", " ") + " UTC"];
    if (stalls[column]) lines.push(`A pause of ${length(stalls[column])}`);
    for (const {title, unit, values} of curves) {
      const [low, mean, high] = values.map(each => each[column]);
      if (mean !== null) lines.push(`${title}: ${mean} ${unit}` + (low < high ? ` (${low} to ${high})` : ""));
    }
    pointer.style.left = `${100 * share}%`;
    pointer.classList.toggle("leftwards", share > 0.5);
    pointer.firstChild.style.top = `${Math.max(0, event.clientY - box.top - 40)}px`;
    pointer.firstChild.textContent = lines.join("\n");
  });
}
