// Routing and periodic refresh.

import { renderDevicePage } from "./device.js";
import { renderFleetPage } from "./fleet.js";
import { renderGroupPage } from "./group.js";
import {
  REFRESH_INTERVAL_MS, createElement, fetchJson, formatAge, renderBadge, renderSection, renderTable,
} from "./parts.js";

const pageElement = document.getElementById("page");
const navElement = document.getElementById("nav");
const filterInput = document.getElementById("filter");
const connectionStatusElement = document.getElementById("connection-status");
let refreshTimer = 0;
let latestRefreshId = 0;

async function renderAuditPage(status) {
  const entries = await fetchJson("v1/audit?limit=200");
  const rows = entries.reverse().map((entry) => [
    createElement("span.muted", formatAge(status.time - entry.at)), entry.actor, entry.text,
  ]);
  return [renderSection("Audit log", renderTable(["When", "Who", "What"], rows, "No entries yet."))];
}

// Update `parent` to match `newNodes`. Unchanged nodes are reused, so that a refresh loses no click or text selection.
function reconcileChildren(parent, newNodes) {
  const oldNodes = [...parent.childNodes];
  for (const oldNode of oldNodes.slice(newNodes.length)) oldNode.remove();
  newNodes.forEach((newNode, index) => {
    const oldNode = oldNodes[index];
    if (!oldNode) parent.append(newNode);
    else if (!oldNode.cloneNode().isEqualNode(newNode.cloneNode())) oldNode.replaceWith(newNode);
    else if (newNode.nodeType === Node.ELEMENT_NODE) {
      oldNode.onclick = newNode.onclick;
      reconcileChildren(oldNode, [...newNode.childNodes]);
    }
  });
}

function renderNavLinks(groups) {
  const groupLinks = groups.map((group) => [`#/group/${group.name}`, `Group ${group.name}`]);
  return [["#/", "Fleet"], ...groupLinks, ["#/audit", "Audit log"]].map(([href, label]) =>
    createElement(href === (location.hash || "#/") ? "a.current" : "a", { href }, label));
}

async function refreshPage() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.token = token;
    history.replaceState(null, "", "#/");
  }
  const [pageType = "", name] = location.hash.split("/").slice(1);
  const refreshId = ++latestRefreshId;
  clearTimeout(refreshTimer);
  try {
    const status = await fetchJson("v1/status");
    const renderPage = { device: renderDevicePage, group: renderGroupPage, audit: renderAuditPage }[pageType];
    const sections = await (renderPage ? renderPage(status, name) : renderFleetPage(status, filterInput.value));
    if (refreshId !== latestRefreshId) return;
    reconcileChildren(navElement, renderNavLinks(status.groups));
    reconcileChildren(pageElement, sections.filter(Boolean));
    reconcileChildren(connectionStatusElement, [renderBadge("live", "success")]);
    filterInput.hidden = Boolean(renderPage);
  } catch (error) {
    if (refreshId !== latestRefreshId) return;
    if (error.status === 401) {
      const command = createElement("code", "acclimate dashboard");
      reconcileChildren(pageElement, [renderSection("Sign in", "Open the URL that ", command, " prints.")]);
    }
    const message = error.status ? error.message : "hub unreachable";
    reconcileChildren(connectionStatusElement, [renderBadge(message, "error")]);
  }
  refreshTimer = setTimeout(refreshPage, REFRESH_INTERVAL_MS);
}

addEventListener("hashchange", refreshPage);
filterInput.addEventListener("input", refreshPage);
refreshPage();
