// The device page: cameras, and a timeline of domain shifts and accuracy.

import { getDeviceProblem, renderCameraCells } from "./fleet.js";
import {
  createElement, fetchJson, formatAge, getDomainColor, renderAccuracy, renderBadge, renderHalfWidthSection,
  renderSection, renderSwatch, renderTable, renderTiles,
} from "./parts.js";

const CHART_WIDTH = 1200;
const CHART_HEIGHT = 230;
const MARGIN_LEFT = 36;
const MARGIN_TOP = 26;
const MARGIN_BOTTOM = 24;
const CLASS_BY_EVENT_TYPE = { alarm: "error", problem: "error", model: "success", domain: "active" };
const MAX_LISTED_EVENTS = 12;

function renderTimelineChart(cameraName, events, nowS) {
  const filterEvents = (eventType) => events.filter((event) => event.kind === eventType);
  const startS = events[0].at;
  const accuracyEvents = filterEvents("accuracy");
  const domainEvents = filterEvents("domain");
  const maxScore = Math.max(0, ...accuracyEvents.map((event) => event.accuracy.score));
  const maxPercent = Math.max(10, Math.ceil(maxScore * 11) * 10);
  const scaleX = (timestampS) =>
    MARGIN_LEFT + ((CHART_WIDTH - MARGIN_LEFT - 4) * (timestampS - startS)) / Math.max(1, nowS - startS);
  const scaleY = (percent) =>
    CHART_HEIGHT - MARGIN_BOTTOM - ((CHART_HEIGHT - MARGIN_BOTTOM - MARGIN_TOP) * percent) / maxPercent;

  const renderDomainBand = (event, index) => {
    const left = scaleX(event.at);
    const width = scaleX(domainEvents[index + 1]?.at ?? nowS) - left;
    const attributes = { x: left, width, fill: getDomainColor(event.text === "(root)" ? [] : event.text.split("/")) };
    return [
      createElement("rect", { ...attributes, y: MARGIN_TOP, height: scaleY(0) - MARGIN_TOP, opacity: 0.16 }),
      createElement("rect", { ...attributes, y: MARGIN_TOP - 5, height: 5 }, createElement("title", event.text)),
      width > 8 * event.text.length && createElement("text", { x: left + 2, y: MARGIN_TOP - 11 }, event.text),
    ];
  };
  const renderGridLine = (percent) => [
    createElement("line.grid", { x1: MARGIN_LEFT, x2: CHART_WIDTH, y1: scaleY(percent), y2: scaleY(percent) }),
    createElement("text", { x: MARGIN_LEFT - 8, y: scaleY(percent) + 4, "text-anchor": "end" }, percent),
  ];
  const renderEventMarker = (event) => createElement(`line.marker.${CLASS_BY_EVENT_TYPE[event.kind]}`,
    { x1: scaleX(event.at), x2: scaleX(event.at), y1: MARGIN_TOP, y2: scaleY(0) },
    createElement("title", event.text),
  );
  const renderAccuracyPoint = ({ at: timestampS, accuracy: { score, frames: frameCount, source } }) => {
    const age = formatAge(nowS - timestampS);
    return createElement("circle", { cx: scaleX(timestampS), cy: scaleY(100 * score), r: 3.5 },
      createElement("title", `${(100 * score).toFixed(1)} on ${frameCount} frames, labels by ${source}, ${age}`),
    );
  };

  const points = accuracyEvents.map((event) => `${scaleX(event.at)},${scaleY(100 * event.accuracy.score)}`).join(" ");
  const legendItems = [
    ["text", accuracyEvents[0]?.accuracy.metric ?? "no accuracy yet"], ["error", "alarm"], ["success", "new model"],
  ];
  return renderSection(
    `Shifts and accuracy: ${cameraName}`,
    createElement("svg.chart", { viewBox: `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`, role: "img" },
      domainEvents.map(renderDomainBand),
      [0, maxPercent / 2, maxPercent].map(renderGridLine),
      [...filterEvents("alarm"), ...filterEvents("model")].map(renderEventMarker),
      createElement("polyline.series", { points }),
      accuracyEvents.map(renderAccuracyPoint),
      createElement("text", { x: MARGIN_LEFT, y: CHART_HEIGHT - 5 }, formatAge(nowS - startS)),
      createElement("text", { x: CHART_WIDTH, y: CHART_HEIGHT - 5, "text-anchor": "end" }, "now"),
    ),
    createElement("div.legend",
      legendItems.map(([colorName, label]) => createElement("span", renderSwatch(`var(--${colorName})`), label)),
    ),
  );
}

export async function renderDevicePage(status, name) {
  const device = status.devices.find((device) => device.name === name);
  if (!device) return [renderSection("Not found", `No device is named ${name}.`)];
  const events = await fetchJson(`v1/devices/${name}/timeline`);
  const { state, telemetry } = device;
  const properties = [
    ["group", device.group],
    ["tags", device.tags.join(", ")],
    ["hardware", device.hardware],
    ["runtime", state?.runtime],
    ["version", state && (state.version ?? "0.1.0")],
    ["tuner", state?.tuning],
    ["problem", getDeviceProblem(device)],
    ...Object.entries(device.settings).map(([key, value]) => [key, JSON.stringify(value)]),
  ];
  const propertyRows = properties
    .filter(([, value]) => value)
    .map(([label, value]) => [createElement("span.muted", label), value]);
  const cameraRows = Object.keys(state?.cameras ?? {})
    .map((cameraName) => [cameraName, ...renderCameraCells(device, cameraName)]);
  const eventRows = events.slice(-MAX_LISTED_EVENTS).reverse().map((event) => [
    createElement("span.muted", formatAge(status.time - event.at)),
    renderBadge(event.kind, CLASS_BY_EVENT_TYPE[event.kind]),
    event.accuracy ? renderAccuracy(event.accuracy, status.time - event.at) : event.text,
  ]);
  const eventsByCamera = Map.groupBy(events.filter((event) => event.camera), (event) => event.camera);
  return [
    renderTiles([
      [device.presence, name, getDeviceProblem(device) && "error"],
      ["frames per second", telemetry?.fps.toFixed(1) ?? "–"],
      ["ms per frame", telemetry?.latency_ms?.toFixed(1) ?? "–"],
      ["model switches", telemetry?.switches ?? "–"],
      ["MB of traffic", telemetry ? (telemetry.traffic_bytes / 1e6).toFixed(1) : "–"],
    ]),
    ...[...eventsByCamera].map(([camera, cameraEvents]) => renderTimelineChart(camera, cameraEvents, status.time)),
    renderHalfWidthSection(
      "Current state",
      renderTable(["Camera", "Domain", "Expert", "Accuracy"], cameraRows, "No camera has reported."),
      renderTable([], propertyRows),
    ),
    renderHalfWidthSection("Recent events", renderTable([], eventRows, "No events yet.")),
  ];
}
