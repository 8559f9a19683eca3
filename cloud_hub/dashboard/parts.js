// The API client, formatters and components that all pages share. Text enters the DOM only as text nodes.

export const REFRESH_INTERVAL_MS = 1500;
export const REVERTED_STAGES = ["rolled-back", "replaced"];
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "g", "rect", "line", "circle", "polyline", "text", "image", "title"]);
const DOMAIN_COLORS = { day: "#f2b134", twilight: "#d9736a", night: "#4c5fc4", "": "#8793a5" };
const CLASS_BY_STATUS = {
  online: "success", done: "success", published: "success",
  rolling: "active", checking: "active",
  waiting: "warning", paused: "warning", undecided: "warning",
  lost: "error", "rolled-back": "error", failed: "error",
};
const TIME_UNITS = [[86400, "days"], [3600, "h"], [60, "min"]];
const ACTION_BY_STAGE = { rolling: ["pause", "Pause"], paused: ["resume", "Resume"], waiting: ["approve", "Approve"] };

// Create an element from a "tag.class" selector, an optional attribute object and children.
// Nested arrays of children are flattened, and falsy children other than 0 are skipped.
export function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag) ? document.createElementNS(SVG_NAMESPACE, tag) : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (name === "onclick") element.onclick = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export async function sendRequest(path, method = "GET") {
  const headers = { authorization: `Bearer ${sessionStorage.token}`, "acclimate-user": "the dashboard" };
  const response = await fetch(path, { method, headers });
  if (!response.ok) throw Object.assign(new Error((await response.json()).detail), { status: response.status });
  return response;
}

export const fetchJson = async (path) => (await sendRequest(path)).json();
export const formatDomain = (domain) => domain.join("/") || "(root)";
export const formatNumber = (number) => number.toLocaleString("en");

// Format `ageS` in the largest unit that fits at least twice, such as "90 min ago".
export function formatAge(ageS) {
  const [unitS, unit] = TIME_UNITS.find(([unitS]) => ageS >= 2 * unitS) ?? [1, "s"];
  return `${Math.round(Math.max(0, ageS) / unitS)} ${unit} ago`;
}

// The color depends only on the domain's first level.
export function getDomainColor([firstLevel = ""]) {
  const hue = [...firstLevel].reduce((hash, character) => (hash * 31 + character.codePointAt(0)) % 360, 7);
  return Object.hasOwn(DOMAIN_COLORS, firstLevel) ? DOMAIN_COLORS[firstLevel] : `hsl(${hue} 50% 52%)`;
}

export const renderHash = (hash) => createElement("code", hash.slice(0, 8));
export const renderBadge = (text, className = CLASS_BY_STATUS[text] ?? "muted") =>
  createElement(`span.badge.${className}`, text);
export const renderSection = (title, ...content) => createElement("section", createElement("h2", title), content);
export const renderHalfWidthSection = (title, ...content) =>
  createElement("section.half-width", createElement("h2", title), content);
export const renderSwatch = (background) => createElement("span.swatch", { style: { background } });
export const renderDomain = (domain) =>
  createElement("span", renderSwatch(getDomainColor(domain)), formatDomain(domain));

export function renderTiles(tiles) {
  const renderTile = ([label, value, className]) =>
    createElement("div", createElement(className ? `b.${className}` : "b", value), createElement("span.muted", label));
  return createElement("section.tiles", tiles.map(renderTile));
}

export function renderTable(headers, rows, emptyText) {
  if (!rows.length) return createElement("p.muted", emptyText);
  return createElement("table",
    createElement("tr", headers.map((header) => createElement("th", header))),
    rows.map((cells) => createElement("tr", cells.map((cell) => createElement("td", cell)))),
  );
}

export function renderAccuracy(accuracy, ageS) {
  if (!accuracy) return createElement("span.muted", "not measured");
  const reference = accuracy.source === "user" ? "your labels" : `agreement with ${accuracy.source}`;
  return [
    createElement("b", (100 * accuracy.score).toFixed(1)),
    ` ${accuracy.metric}`,
    createElement("small", `${accuracy.frames} frames, ${reference}, ${formatAge(ageS)}`),
  ];
}

function renderActionButton(rollout, action, label) {
  const shortHash = rollout.expert.bundle.graph.sha256.slice(0, 8);
  return createElement(action === "rollback" ? "button.error" : "button", {
    async onclick() {
      if (action === "rollback" && !confirm(`Roll back ${shortHash} on every device permanently?`)) return;
      await sendRequest(`v1/rollouts/${rollout.id}/${action}`, "POST").catch((error) => alert(error.message));
      dispatchEvent(new Event("hashchange")); // This triggers a page refresh.
    },
  }, label);
}

function renderRolloutCells(rollout, nowS) {
  const targets = [...rollout.targets.devices, ...rollout.targets.tags.map((tag) => `tag ${tag}`)];
  const targetText = targets.slice(0, 4).join(", ") + (targets[4] ? ", …" : "") || `all of ${rollout.group}`;
  const isReverted = REVERTED_STAGES.includes(rollout.stage);
  const stageAction = ACTION_BY_STAGE[rollout.stage];
  return [
    [
      `${rollout.id} · `,
      renderHash(rollout.expert.bundle.graph.sha256),
      createElement("small", `${rollout.by}, ${formatAge(nowS - rollout.started)}`),
    ],
    [renderDomain(rollout.expert.domain), createElement("small", targetText)],
    [
      renderBadge(rollout.stage),
      rollout.detail,
      rollout.evidence && !rollout.detail.includes(rollout.evidence) && createElement("small", rollout.evidence),
    ],
    rollout.total > 0 && !isReverted && [
      createElement("progress", { value: rollout.ready, max: rollout.total }),
      createElement("small", `${formatNumber(rollout.ready)} of ${formatNumber(rollout.total)}`),
    ],
    createElement("div.actions",
      stageAction && renderActionButton(rollout, ...stageAction),
      !isReverted && renderActionButton(rollout, "rollback", "Roll back"),
    ),
  ];
}

export function renderRollouts(rollouts, nowS) {
  const rows = rollouts.toSorted((a, b) => b.id - a.id).map((rollout) => renderRolloutCells(rollout, nowS));
  const headers = ["Rollout", "Target", "Stage", "Devices", ""];
  return renderSection("Rollouts", renderTable(headers, rows, "No experts yet. Run acclimate train."));
}
