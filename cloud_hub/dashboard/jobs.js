// The table of federated jobs, with a chart of each job's score against the budget used.

import { createElement, formatNumber, renderBadge, renderSection, renderTable } from "./parts.js";

const CHART_WIDTH = 220;
const CHART_HEIGHT = 44;
const CLASS_BY_STAGE = { gathering: "active", learning: "active", scoring: "active" };

function renderScoreChart({ curve: points, measure: metric }) {
  const values = points.map((point) => point.value);
  const minValue = Math.min(...values);
  const maxValue = Math.max(...values);
  const budgetUsed = points.at(-1).spent;
  const formatCoordinates = (point) => {
    const x = (CHART_WIDTH * point.spent) / (budgetUsed || 1);
    const y = CHART_HEIGHT - 2 - ((CHART_HEIGHT - 4) * (point.value - minValue)) / (maxValue - minValue || 1);
    return `${x},${y}`;
  };
  const title = `${metric} from ${minValue.toPrecision(3)} to ${maxValue.toPrecision(3)}, against the budget used`;
  return createElement("svg.chart.small", { viewBox: `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`, role: "img" },
    createElement("title", title),
    createElement("polyline.series", { points: points.map(formatCoordinates).join(" ") }),
  );
}

function renderJobCells(job) {
  const { plan, mode } = job.order;
  const participants = Object.values(job.devices);
  const budgetUsed = Math.max(0, ...participants.map((participant) => participant.spent));
  const summary = `${mode}, ${formatNumber(participants.length)} devices, ${formatNumber(job.version)} aggregations`;
  return [
    [`${job.id} · ${plan.learner}`, createElement("small", summary)],
    [renderBadge(job.stage, CLASS_BY_STAGE[job.stage]), job.detail],
    [
      createElement("progress", { value: budgetUsed, max: plan.budget }),
      createElement("small", `${formatNumber(budgetUsed)} of ${formatNumber(plan.budget)} ${plan.unit}`),
    ],
    job.curve.length > 0 && [
      createElement("b", job.curve.at(-1).value.toPrecision(3)),
      createElement("small", job.measure),
    ],
    job.curve.length > 1 && renderScoreChart(job),
  ];
}

export function renderFederatedJobs(jobs) {
  const rows = jobs.toReversed().map(renderJobCells);
  const headers = ["Job", "Stage", "Budget", "Score", "Score by budget"];
  return rows.length > 0 && renderSection("Federated jobs", renderTable(headers, rows));
}
