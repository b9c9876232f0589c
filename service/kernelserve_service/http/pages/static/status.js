// Draws the status page from the readings of the last minute.
"use strict";

const PERIOD_MS = 2000;
const WINDOW_MS = 60_000;
const MOST_GROUPS = 8;
const SOURCES = { memory: "in memory", disk: "on disk", compiled: "compiled" };

const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const whole = (value) => Math.round(value).toLocaleString("en");
const brief = (value) =>
  value >= 100 ? whole(value) : String(Number(value.toPrecision(value < 1 ? 2 : 3)));
const orDash = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const number = orDash(brief);
const percent = orDash((share) => `${Math.round(100 * share)}%`);
const duration = orDash((seconds) =>
  seconds < 1 ? `${brief(1000 * seconds)} ms` : `${brief(seconds)} s`,
);

function size(bytes) {
  const power = Math.floor(Math.log2(bytes || 1) / 10);
  return `${brief(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const span = (className, ...children) => element("span", { className }, ...children);
const bar = (value, max) => element("progress", { max: max || 1, value });
const outOf = (value, most, format) =>
  span("", format(value), span("faint", ` of ${format(most)}`));

function fill(section, rows, ifEmpty) {
  const row = (cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  $(`${section} tbody`).replaceChildren(
    ...(rows.length ? rows : [[span("faint", ifEmpty)]]).map(row),
  );
}

function drawTrend(section, readings, measure, format) {
  const now = readings.at(-1);
  const known = readings.filter((reading) => Number.isFinite(measure(reading)));
  const top = Math.max(...known.map(measure)) || 1;
  const points = known.map((reading) => [reading.time - now.time, 1 - measure(reading) / top]);
  const floor = points.length ? [points.at(-1)[0], 1.1, points[0][0], 1.1] : [];
  $(`${section} output`).value = format(measure(now));
  $(`${section} svg`).setAttribute(
    "viewBox",
    `${PERIOD_MS - WINDOW_MS} -0.1 ${WINDOW_MS - PERIOD_MS} 1.15`,
  );
  $(`${section} polyline`).setAttribute("points", points);
  $(`${section} polygon`).setAttribute("points", [...points, ...floor]);
}

function drawDevices({ replicas, seconds }) {
  const row = ({ name, device, ready, model, target, max_queue, samples, change }) => {
    const state = samples ? span("good", "ready") : span("bad", ready ? "no answer" : "not ready");
    const who = [device, state, span("faint", name)];
    if (!samples) return [...who, "", "", "", "", ""];
    const memory = [
      samples.total("device_memory_used_bytes"),
      samples.total("device_memory_bytes"),
    ];
    return [
      ...who,
      span("", model, " ", span("faint", target)),
      span("", bar(...memory), outOf(...memory, size)),
      outOf(samples.total("requests_in_progress"), max_queue, whole),
      number(change?.total("requests_total") / seconds),
      percent(change?.total("phase_seconds_sum", ({ phase }) => phase === "kernel") / seconds),
    ];
  };
  fill("#devices", replicas.map(row), "There is no replica.");
}

function drawRequests(readings) {
  const { samples } = readings.at(-1);
  const recent = Samples.merge(readings.map((reading) => reading.change));
  const seconds = sum(readings, (reading) => reading.seconds || 0);
  const routes = samples.select("request_seconds_count").sort((a, b) => b.value - a.value);
  const row = ({ route, value }) => {
    const here = (sample) => sample.route === route;
    const failed = samples.total(
      "requests_total",
      (sample) => here(sample) && sample.status >= 400,
    );
    return [
      route,
      number(recent.total("requests_total", here) / seconds),
      duration(recent.meanSeconds(here)),
      duration(recent.secondsUnder(0.95, here)),
      whole(value),
      span(failed ? "bad" : "faint", whole(failed)),
    ];
  };
  fill("#requests", routes.map(row), "None yet.");
}

function drawTensors({ live, samples }) {
  const groups = Map.groupBy(
    live.flatMap((replica) => replica.tensors),
    ({ dtype, shape }) => `${dtype} [${shape.join(", ")}]`,
  );
  const rows = [...groups]
    .map(([kind, parts]) => [
      kind,
      sum(parts, (part) => part.count),
      sum(parts, (part) => part.bytes),
    ])
    .sort((a, b) => b[2] - a[2])
    .slice(0, MOST_GROUPS);
  const [count, bytes] = [samples.total("resident_tensors"), samples.total("resident_bytes")];
  const rest = ["others", count - sum(rows, (row) => row[1]), bytes - sum(rows, (row) => row[2])];
  if (groups.size > MOST_GROUPS && rest[1] > 0) rows.push(rest);
  const quota = size(samples.total("resident_quota_bytes"));
  $("#tensors small").textContent = `${counted(count, "tensor")}, ${size(bytes)} of ${quota}`;
  fill(
    "#tensors",
    rows.map(([kind, count, bytes]) => [kind, whole(count), size(bytes)]),
    "None.",
  );
}

function drawCache({ samples, disk }) {
  const runs = samples.total("runs_total");
  const row = ([source, words]) => {
    const count = samples.total("runs_total", ({ cache }) => cache === source);
    return [words, whole(count), percent(count / runs)];
  };
  fill("#cache", Object.entries(SOURCES).map(row));
  $("#cache small").textContent = disk
    ? `${counted(disk.entries, "kernel")} on disk, ${size(disk.bytes)} of ${size(disk.max_bytes)}`
    : "";
  $("#cache p").textContent = disk?.problem ? `Kernels are not being saved: ${disk.problem}` : "";
}

function draw(readings) {
  const now = readings.at(-1);
  const { replicas, live } = now;
  const health = live.length === replicas.length ? "good" : "bad";
  showState(`${live.length} of ${counted(replicas.length, "device")} ready`, health);
  $("#version").textContent = [...new Set(live.map((replica) => replica.version))].join(", ");
  drawTrend(
    "#rate",
    readings,
    ({ change, seconds }) => change.total("requests_total") / seconds,
    number,
  );
  drawTrend("#time", readings, ({ change }) => change.meanSeconds(), duration);
  drawTrend("#queue", readings, ({ samples }) => samples.total("requests_in_progress"), whole);
  drawTrend("#memory", readings, ({ samples }) => samples.total("device_memory_used_bytes"), size);
  drawDevices(now);
  drawRequests(readings);
  drawTensors(now);
  drawCache(now);
}

/** The token itself never appears: the snippets take it from the environment. */
function drawSnippet() {
  const url = new URL(".", location).href.replace(/\/$/, "");
  const snippets = {
    curl: [
      `curl '${url}/v1/reduce' \\`,
      token() && `  -H "Authorization: Bearer $KERNELSERVE_TOKEN" \\`,
      `  -H 'Content-Type: application/json' \\`,
      `  -d '{"x": [[1, 5, 2], [7, 0, 7]], "op": "max", "axes": 1}'`,
    ],
    Python: [
      "from kernelserve import Client\n",
      token() && "# It reads the token from KERNELSERVE_TOKEN.",
      `with Client(${JSON.stringify(url)}) as ks:`,
      `    print(ks.reduce([[1, 5, 2], [7, 0, 7]], "max", axes=1))`,
    ],
  };
  const text = snippets[$("#snippet select").value].filter(Boolean).join("\n");
  if ($("#snippet pre").textContent === text) return; // or the reader's selection would be lost
  $("#snippet pre").textContent = text;
  $("#snippet button").textContent = "Copy";
}

function copySnippet() {
  getSelection().selectAllChildren($("#snippet pre"));
  // `navigator.clipboard` exists only under TLS and on loopback.
  if (document.execCommand("copy")) $("#snippet button").textContent = "Copied";
}

async function watch() {
  let [reader, readings] = [new Reader(), []];
  for (;;) {
    try {
      const now = await withToken(() => reader.read());
      readings = [...readings.filter(({ time }) => now.time - time < WINDOW_MS), now];
      draw(readings);
      drawSnippet();
      Object.assign($("main"), { hidden: false, className: "" });
    } catch (error) {
      showFailure(error);
      $("main").className = "stale";
    }
    await new Promise((wake) => setTimeout(wake, PERIOD_MS));
    if (document.hidden) {
      await new Promise((wake) =>
        document.addEventListener("visibilitychange", wake, { once: true }),
      );
      reader = new Reader(); // What it missed is not part of the last minute.
    }
  }
}

$("#snippet select").onchange = drawSnippet;
$("#snippet button").onclick = copySnippet;
watch();
