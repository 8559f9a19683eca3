// The group page: the taxonomy with sample frames, the retraining queues and the rollouts.

import {
  createElement, fetchJson, formatAge, formatDomain, formatNumber, getDomainColor, renderAccuracy, renderBadge,
  renderDomain, renderHalfWidthSection, renderHash, renderRollouts, renderSection, renderSwatch, renderTable,
  renderTiles, sendRequest,
} from "./parts.js";

const SAMPLE_COUNT = 3;
const MAX_CAPTIONS = 4;
const URL_REVOKE_DELAY_MS = 30000; // A replaced image can still be displayed until the refresh completes.
// Maps a group and a domain to `{ frameCount, samples }`. An entry is reloaded when the domain's frame count changes.
const sampleCache = new Map();

async function loadSamples(groupName, { domain, frames: frameCount }) {
  const key = `${groupName} ${formatDomain(domain)}`;
  if (sampleCache.get(key)?.frameCount !== frameCount) {
    const framesPath = `v1/groups/${groupName}/frames`;
    const query = `latest=${8 * SAMPLE_COUNT}&domain=${encodeURIComponent(domain.join("/"))}`;
    const subtreeFrames = await fetchJson(`${framesPath}?${query}`);
    const domainFrames = subtreeFrames.filter((frame) => formatDomain(frame.domain) === formatDomain(domain));
    const stride = Math.ceil(domainFrames.length / SAMPLE_COUNT);
    const selectedFrames = domainFrames.filter((_, index) => index % stride === 0);
    const loadImage = async (frame) => {
      const response = await sendRequest(`${framesPath}/${frame.sha256}`);
      return { ...frame, url: URL.createObjectURL(await response.blob()) };
    };
    const oldSamples = sampleCache.get(key)?.samples ?? [];
    sampleCache.set(key, { frameCount, samples: await Promise.all(selectedFrames.map(loadImage)) });
    for (const sample of oldSamples) setTimeout(() => URL.revokeObjectURL(sample.url), URL_REVOKE_DELAY_MS);
  }
  return sampleCache.get(key).samples;
}

function renderSample({ url, width, height, annotation: { output, source } }) {
  const fontSize = height / 12;
  const boxes = (output.boxes ?? []).map(([left, top, right, bottom], index) => (
    { x: left, y: top, width: right - left, height: bottom - top, name: output.names[index] }
  ));
  const widestBoxes = boxes.toSorted((a, b) => b.width - a.width).slice(0, MAX_CAPTIONS);
  const renderCaption = (x, y, text) =>
    createElement("text", { x, y: Math.max(fontSize, y), "font-size": fontSize }, text);
  return createElement("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" },
    createElement("title", `${[...new Set(output.names)].join(", ") || "no objects"}; labels by ${source}`),
    createElement("image", { href: url, width, height }),
    boxes.map(({ name, ...bounds }) => createElement("rect", bounds)),
    widestBoxes.map((box) => renderCaption(box.x, box.y - fontSize / 4, box.name)),
    !output.boxes && renderCaption(fontSize / 2, height - fontSize / 2, output.names.slice(0, MAX_CAPTIONS).join(", ")),
  );
}

async function renderDomainSubtree(group, domain, status) {
  const isSameDomain = (otherDomain) => formatDomain(otherDomain) === formatDomain(domain);
  const isInSubtree = (otherDomain) => isSameDomain(otherDomain.slice(0, domain.length));
  const descendants = [...group.domains, ...group.experts]
    .map((item) => item.domain)
    .filter((otherDomain) => isInSubtree(otherDomain) && !isSameDomain(otherDomain));
  const childValues = [...new Set(descendants.map((descendant) => descendant[domain.length]))].sort();
  const domainStatus = group.domains.find((domainStatus) => isSameDomain(domainStatus.domain));
  const expert = group.experts.find((expert) => isSameDomain(expert.domain));
  const frameCount = group.domains
    .filter((domainStatus) => isInSubtree(domainStatus.domain))
    .reduce((sum, domainStatus) => sum + domainStatus.frames, 0);
  const cameraCount = status.devices
    .filter((device) => device.group === group.name && device.presence === "online")
    .flatMap((device) => Object.values(device.state?.cameras ?? {}))
    .filter((camera) => isInSubtree(camera.domain)).length;
  const cameraText = `${formatNumber(cameraCount)} ${cameraCount === 1 ? "camera" : "cameras"}`;
  const renderChild = (value) => renderDomainSubtree(group, [...domain, value], status);
  return createElement("li",
    createElement("div.node",
      createElement("div",
        createElement("b", renderSwatch(getDomainColor(domain)), domain.at(-1) ?? "(root)"),
        createElement("span.muted", ` ${formatNumber(frameCount)} frames · ${cameraText}`),
        expert && createElement("p",
          renderHash(expert.bundle.graph.sha256),
          " ",
          renderAccuracy(expert.validation, status.time - expert.validation?.measured),
        ),
      ),
      domainStatus && createElement("div.samples", (await loadSamples(group.name, domainStatus)).map(renderSample)),
    ),
    createElement("ul", await Promise.all(childValues.map(renderChild))),
  );
}

function renderTeacher({ teacher, teacher_progress: progress }) {
  if (!teacher && !progress) return null;
  const formatScore = (score) => (score === null ? "–" : (100 * score).toFixed(1));
  const rows = Object.entries(teacher?.classes ?? {}).map(([name, entry]) => (
    [name, formatScore(entry.score), formatScore(entry.expert_score), entry.components.join(" + ") || "not labeled"]
  ));
  const progressText = progress?.error ?? `${progress?.stage}, ${Math.round(100 * progress?.share)}%`;
  return renderSection("Fitted teacher", createElement("div",
    progress && createElement("p.muted", `Fitting: ${progressText}`),
    renderTable(["Class", "Teacher's score", "Expert's score", "Labeled by"], rows, "No teacher is fitted yet."),
  ));
}

export async function renderGroupPage(status, name) {
  const group = status.groups.find((group) => group.name === name);
  if (!group) return [renderSection("Not found", `No group is named ${name}.`)];
  const { running, high, middle, low } = group.queues;
  const jobRows = [running, ...high, ...middle, ...low].filter(Boolean).map((job) => [
    renderDomain(job.domain),
    job === running ? renderBadge("training", "active") : renderBadge(`${job.queue} queue`),
    formatNumber(job.frames),
  ]);
  const attemptRows = group.attempts.slice(-5).reverse().map((attempt) => [
    [renderDomain(attempt.domain), createElement("small", formatAge(status.time - attempt.ended))],
    [renderBadge(attempt.outcome), createElement("small", attempt.detail)],
  ]);
  return [
    renderTiles([
      ["group", name],
      ["mode", group.mode],
      ["task", group.spec?.task ?? "–"],
      ["classes", group.spec?.classes.length ?? "–"],
    ]),
    renderSection(
      `Taxonomy: ${group.dimensions.join(" › ")}`,
      createElement("ul.tree", await renderDomainSubtree(group, [], status)),
    ),
    renderHalfWidthSection("Retraining queues", renderTable(["Domain", "State", "Frames"], jobRows, "No queued jobs.")),
    renderHalfWidthSection("Recent jobs", renderTable([], attemptRows, "No finished jobs.")),
    renderTeacher(group),
    renderRollouts(group.rollouts.slice(-12), status.time),
  ].filter(Boolean);
}
