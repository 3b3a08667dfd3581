"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const root = document.documentElement;
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

// Tables

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const numeric = header.classList.contains("number");
  const order = header.getAttribute("aria-sort");
  const descending = order ? order === "ascending" : numeric;
  all("th", header.parentNode).forEach((each) => each.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  // The page gives each cell the rank of its value in the column. A blank cell stays last.
  const rank = (row) => row.cells[header.cellIndex].dataset.rank;
  const compare = (a, b) => rank(a) - rank(b);
  const missing = (row) => rank(row) === undefined;
  const rows = [...body.rows];
  const measured = rows.filter((row) => !missing(row));
  measured.sort((a, b) => (descending ? compare(b, a) : compare(a, b)));
  body.append(...measured, ...rows.filter(missing));
}

function filterBy(input) {
  const wanted = input.value.toLowerCase();
  for (const row of all("tbody tr", input.closest(".card"))) {
    const texts = [row.textContent, ...all(".cut", row).map((name) => name.title)];
    row.hidden = !texts.some((text) => text.toLowerCase().includes(wanted));
  }
}

/** Switch between a shortened name and the whole one, because a phone cannot hover. */
function toggleName(name) {
  [name.textContent, name.title] = [name.title, name.textContent];
}

// Charts

/** Plotly cannot read CSS variables, so each is replaced by its colour in the current theme. */
function withColours(value, isColour = false) {
  if (Array.isArray(value)) return value.map((item) => withColours(item, isColour));
  if (value && typeof value === "object") {
    return Object.fromEntries(
      Object.entries(value).map(([key, item]) => [key, withColours(item, /color/.test(key))]),
    );
  }
  return isColour && /^var\(--[\w-]+\)$/.test(value) ? colourOf(value) : value;
}

const colours = new Map();
function colourOf(variable) {
  if (!colours.has(variable)) {
    const probe = document.getElementById("colour-probe");
    probe.style.color = variable;
    colours.set(variable, getComputedStyle(probe).color);
  }
  return colours.get(variable);
}

function template() {
  const axis = {
    automargin: true,
    gridcolor: "var(--line)",
    linecolor: "var(--line)",
    zerolinecolor: "var(--line)",
    ticklabelstandoff: 3,
    title: { standoff: 8 },
  };
  return {
    layout: {
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "var(--muted)" },
      paper_bgcolor: "var(--card)",
      plot_bgcolor: "var(--card)",
      colorway: [1, 2, 3, 4, 5, 6, 7, 8].map((number) => `var(--series-${number})`),
      margin: { l: 8, r: 8, t: 28, b: 8 },
      xaxis: axis,
      yaxis: axis,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
      modebar: { bgcolor: "var(--card)", color: "var(--neutral)", activecolor: "var(--text)" },
      // Plotly drops a tooltip that is too large for the chart. Ours needs only its text.
      hoverlabel: { namelength: -1, font: { size: 1 } },
    },
  };
}

const NARROW_PIXELS = 640;
const LABEL_FONT_PIXELS = 11;
const LEAST_CUT_LABEL_PIXELS = 110;
const CONFIG = {
  displaylogo: false,
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
  showTips: false,
};
/** On a phone or a tablet, a swipe across a chart has to scroll the page. */
const isHandheld = matchMedia(`(max-width: ${NARROW_PIXELS}px), (pointer: coarse)`);

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `${LABEL_FONT_PIXELS}px ${getComputedStyle(document.body).fontFamily}`;

/** Return the label, without its middle if need be, or "" if there is no room for it. */
function fitted(label, pixels) {
  const fits = (text) => pixels > 6 && ruler.measureText(text).width + 6 <= pixels;
  if (fits(label)) return label;
  if (pixels < LEAST_CUT_LABEL_PIXELS) return "";
  for (let half = label.length >> 1; half > 0; half--) {
    const cut = `${label.slice(0, half)}…${label.slice(-half)}`;
    if (fits(cut)) return cut;
  }
  return "";
}

/** Label each bar where its visible part starts, so that enclosing spans keep their names. */
function labelTimeline(chart) {
  const [from, to] = chart.layout.xaxis.range;
  const pixelsPerUnit = chart.querySelector(".nsewdrag").getAttribute("width") / (to - from);
  const labels = { x: [], y: [], text: [] };
  for (const bars of chart.data.slice(0, -1)) {
    bars.hovertext.forEach((label, bar) => {
      const start = Math.max(bars.base[bar], from);
      const end = Math.min(bars.base[bar] + bars.x[bar], to);
      const text = fitted(unescaped(label), (end - start) * pixelsPerUnit);
      if (!text) return;
      labels.x.push(start + 3 / pixelsPerUnit);
      labels.y.push(bars.y[bar]);
      labels.text.push(escaped(text));
    });
  }
  const { x, y, text } = labels;
  return Plotly.restyle(chart, { x: [x], y: [y], text: [text] }, chart.data.length - 1);
}

const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const unescaped = (text) =>
  text.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");

function zoomTimeline(button) {
  const chart = button.closest("figure").querySelector(".chart");
  const { range, maxallowed: whole } = chart.layout.xaxis;
  const [from, to] = range;
  const length = Math.min(whole, (to - from) * button.dataset.scale);
  const middle = (from + to) / 2 + (to - from) * button.dataset.shift;
  const start = Math.max(0, Math.min(middle - length / 2, whole - length));
  Plotly.relayout(chart, { "xaxis.range": [start, start + length] });
}

const tooltip = document.getElementById("tooltip");
let isTouched = false;
const hideTooltip = () => (tooltip.hidden = true);

function showTooltip(chart, { clientX, clientY }) {
  const lines = all(".hovertext text", chart).flatMap((text) => {
    const parts = all(".line", text);
    return parts.length ? parts : [text];
  });
  tooltip.replaceChildren(
    ...lines.map((line) => {
      const shown = document.createElement("p");
      shown.textContent = line.textContent.replaceAll("\u200b", "");
      if (line.querySelector("[style*=bold]")) shown.style.fontWeight = "bold";
      return shown;
    }),
  );
  tooltip.hidden = !lines.length;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const top = clientY + 16 + height < innerHeight ? clientY + 16 : clientY - 16 - height;
  tooltip.style.left = `${Math.max(8, Math.min(clientX + 12, root.clientWidth - width - 8))}px`;
  tooltip.style.top = `${Math.max(8, top)}px`;
}

async function drawChart(chart) {
  const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
  const { narrow, isTimeline } = layout.meta ?? {};
  const isNew = !chart.data;
  layout.width = chart.clientWidth;
  layout.height = chart.wideHeight ??= chart.clientHeight;
  for (const [key, value] of Object.entries((layout.width < NARROW_PIXELS && narrow) || {})) {
    layout[key] = typeof value === "object" ? { ...layout[key], ...value } : value;
  }
  chart.style.height = `${layout.height}px`;
  if (isHandheld.matches) layout.dragmode = false;
  if (isTimeline) {
    const textfont = { size: LABEL_FONT_PIXELS, color: "var(--card)" };
    data.push({ mode: "text", textposition: "middle right", textfont, hoverinfo: "skip", x: [], y: [] });
  }
  // The revision keeps the reader's zoom through a change of theme.
  const figure = withColours({ data, layout: { template: template(), uirevision: 1, ...layout } });
  const displayModeBar = isHandheld.matches ? false : "hover";
  await Plotly.react(chart, figure.data, figure.layout, { ...CONFIG, displayModeBar });
  if (isTimeline) await labelTimeline(chart);
  if (!isNew) return;
  for (const hoverOrTap of ["plotly_hover", "plotly_click"]) {
    chart.on(hoverOrTap, ({ event }) => showTooltip(chart, event));
  }
  // After a tap, the browser imitates a mouse, whose moves must not hide the tooltip again.
  chart.on("plotly_unhover", () => isTouched || hideTooltip());
  if (isTimeline) chart.on("plotly_relayout", () => labelTimeline(chart));
}

/** The library is stored compressed, which makes the file less than half the size. */
async function loadPlotly() {
  const packed = atob(document.getElementById("plotly").textContent);
  const bytes = new Uint8Array(packed.length).map((_, at) => packed.charCodeAt(at));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const script = document.createElement("script");
  script.textContent = await new Response(unpacked).text();
  document.head.append(script);
}

let library;
/** A hidden chart has no size, so it is drawn when its tab opens. */
async function drawCharts(within) {
  root.setAttribute("aria-busy", "true");
  for (const chart of all(".chart", within).filter((each) => each.offsetParent)) {
    await (library ??= loadPlotly());
    await drawChart(chart);
  }
  root.removeAttribute("aria-busy");
}

// Tabs and theme

function openTab(tab) {
  const panels = all(":scope > [role=tabpanel]", tab.parentNode.parentNode);
  [...tab.parentNode.children].forEach((each, position) => {
    each.setAttribute("aria-selected", each === tab);
    panels[position].hidden = each !== tab;
  });
  drawCharts(tab.parentNode.parentNode);
}

const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : systemIsDark.matches);

function applyTheme() {
  document.getElementById("theme").textContent = isDark() ? "Light theme" : "Dark theme";
  colours.clear();
  drawCharts(document);
}

all("th button").forEach((button) => (button.onclick = () => sortBy(button.parentNode)));
all(".table-head input").forEach((input) => (input.oninput = () => filterBy(input)));
all(".cut").forEach((name) => {
  // A reader who is selecting the name to copy it does not want it to change.
  name.onclick = () => getSelection().isCollapsed && toggleName(name);
  name.onkeydown = ({ key }) => key === "Enter" && toggleName(name);
});
all(".zoom button").forEach((button) => (button.onclick = () => zoomTimeline(button)));
all("[role=tab]").forEach((tab) => (tab.onclick = () => openTab(tab)));
document.getElementById("theme").onclick = () => {
  root.dataset.theme = isDark() ? "light" : "dark";
  applyTheme();
};
addEventListener("scroll", hideTooltip);
addEventListener("pointerdown", hideTooltip, true);
addEventListener("pointerover", ({ pointerType }) => (isTouched = pointerType === "touch"), true);
// A phone also resizes the page when it hides its address bar, which changes no chart.
let drawnWidth = innerWidth;
let redrawing;
addEventListener("resize", () => {
  if (innerWidth === drawnWidth) return;
  drawnWidth = innerWidth;
  clearTimeout(redrawing);
  redrawing = setTimeout(drawCharts, 100, document);
});
systemIsDark.onchange = applyTheme;
applyTheme();
