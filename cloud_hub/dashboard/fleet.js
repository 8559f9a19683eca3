// The fleet overview page.

import { renderFederatedJobs } from "./jobs.js";
import {
  REVERTED_STAGES, createElement, formatDomain, formatNumber, getDomainColor, renderAccuracy, renderBadge,
  renderDomain, renderHash, renderRollouts, renderSection, renderSwatch, renderTable, renderTiles,
} from "./parts.js";

const GRID_DEVICE_THRESHOLD = 12;
const MAX_LISTED_DEVICES = 25;
const OFFLINE_COLOR = "var(--border)";
const PROBLEM_COLOR = "var(--error)";

// Return a description of the device's most severe problem, or a falsy value if it has none.
export function getDeviceProblem(device) {
  const rejectionReason = Object.values(device.state?.refused ?? {})[0];
  const fault = Object.values(device.state?.cameras ?? {}).find((camera) => camera.fault)?.fault;
  if (device.muted) return "muted for exceeding the message rate limit";
  if (device.cloned) return "two agents use this identity";
  if (device.presence === "lost") return "connection lost";
  return device.presence === "online" &&
    (device.state?.problem || rejectionReason || (fault && `the image is ${fault}`) || device.state?.fallback);
}

// Return the Domain, Expert and Accuracy cells of one camera.
export function renderCameraCells(device, cameraName) {
  const camera = device.state?.cameras[cameraName];
  const report = device.reports.find((report) => report.camera === cameraName);
  if (!camera) return ["", "", ""];
  return [
    renderDomain(camera.domain),
    [
      camera.expert && renderHash(camera.expert),
      camera.adapter && createElement("small", "with an adapter"),
      device.pinned && createElement("small", "pinned"),
    ],
    renderAccuracy(report?.accuracy, report?.age_s),
  ];
}

const getFirstCameraName = (device) => Object.keys(device.state?.cameras ?? {})[0];
const getDeviceDomain = (device) => device.state?.cameras[getFirstCameraName(device)]?.domain ?? [];
const getDeviceUrl = (device) => `#/device/${device.name}`;
const getSortRank = (device) => (getDeviceProblem(device) ? 0 : device.presence === "online" ? 1 : 2);

function getGridCategory(device) {
  if (getDeviceProblem(device)) return { label: "needs attention", color: PROBLEM_COLOR };
  if (device.presence !== "online") return { label: "offline", color: OFFLINE_COLOR };
  const domain = getDeviceDomain(device);
  return { label: formatDomain(domain.slice(0, 1)), color: getDomainColor(domain) };
}

function renderDeviceGrid(devices) {
  const devicesByLabel = Map.groupBy(devices, (device) => getGridCategory(device).label);
  const sortedDevices = [...devicesByLabel.keys()].sort().flatMap((label) => devicesByLabel.get(label));
  const renderCell = (device) => createElement("a", {
    href: getDeviceUrl(device), title: device.name, style: { background: getGridCategory(device).color },
  });
  const renderLegendItem = ([label, categoryDevices]) => createElement("span",
    renderSwatch(getGridCategory(categoryDevices[0]).color),
    `${label} ${formatNumber(categoryDevices.length)}`,
  );
  return renderSection(
    "Devices by domain",
    createElement("div.device-grid", sortedDevices.map(renderCell)),
    createElement("div.legend", [...devicesByLabel].sort().map(renderLegendItem)),
  );
}

function renderDeviceCells(device) {
  const problem = getDeviceProblem(device);
  return [
    [
      createElement("a", { href: getDeviceUrl(device) }, device.name),
      createElement("small", [device.group, ...device.tags].join(" · ")),
    ],
    [renderBadge(device.presence), problem && createElement("small.error", problem)],
    ...renderCameraCells(device, getFirstCameraName(device)),
    device.presence === "online" && device.telemetry && `${device.telemetry.fps.toFixed(1)} fps`,
  ];
}

function renderDeviceTable(devices) {
  const sortedDevices = devices.toSorted((a, b) => getSortRank(a) - getSortRank(b));
  const rows = sortedDevices.slice(0, MAX_LISTED_DEVICES).map(renderDeviceCells);
  const headers = ["Device", "State", "Domain", "Expert", "Accuracy", "Rate"];
  const hiddenCount = devices.length - MAX_LISTED_DEVICES;
  return renderSection(
    "Devices",
    renderTable(headers, rows, "No devices found. Run acclimate provision."),
    hiddenCount > 0 && createElement("p.muted", `And ${formatNumber(hiddenCount)} more. Use the filter to find one.`),
  );
}

export function renderFleetPage(status, filterText) {
  const searchTerms = filterText.toLowerCase().split(/\s+/);
  const matchingDevices = status.devices.filter((device) => {
    const domainName = formatDomain(getDeviceDomain(device));
    const text = [device.name, device.group, device.presence, device.hardware, ...device.tags, domainName].join(" ");
    return searchTerms.every((term) => text.toLowerCase().includes(term));
  });
  const rollouts = status.groups.flatMap((group) => group.rollouts).sort((a, b) => a.id - b.id);
  const activeRollouts = rollouts.filter((rollout) => !["done", ...REVERTED_STAGES].includes(rollout.stage));
  const unrevokedDevices = status.devices.filter((device) => device.presence !== "revoked");
  const onlineCount = unrevokedDevices.filter((device) => device.presence === "online").length;
  const problemCount = unrevokedDevices.filter(getDeviceProblem).length;
  const retrainingJobs = status.groups
    .flatMap(({ queues }) => [queues.running, ...queues.high, ...queues.middle, ...queues.low])
    .filter(Boolean);
  return [
    renderTiles([
      ["devices online", `${formatNumber(onlineCount)} / ${formatNumber(unrevokedDevices.length)}`],
      ["need attention", formatNumber(problemCount), problemCount && "error"],
      ["experts", formatNumber(status.groups.flatMap((group) => group.experts).length)],
      ["retraining jobs", formatNumber(retrainingJobs.length)],
      ["active rollouts", formatNumber(activeRollouts.length), activeRollouts.length && "active"],
    ]),
    matchingDevices.length > GRID_DEVICE_THRESHOLD && renderDeviceGrid(matchingDevices),
    renderRollouts([...new Set([...activeRollouts, ...rollouts.slice(-3)])], status.time),
    renderFederatedJobs(status.jobs),
    renderDeviceTable(matchingDevices),
  ];
}
