// A zoomable timeline of the operations around one moment: a hang, a delay, or the end of the job.
//
// timeline_windows.h explains which operations the page holds. Each rank has a track. Operations that ran at once, on
// different streams or in one group, go into different lanes of it. So three that ran from 0 to 5, from 2 to 4 and from
// 6 to 7 ms take the first lane, the second, and the first again.

// Further operations are drawn over each other in the last lane, so that 20 tracks still fit on a screen or two.
const MOST_LANES = 4;
// At the end of the job, the first view holds this many operations of a typical rank. Their bars have room for a name.
const FIRST_VIEW_OPS = 24;
// From this error of its GPU's clock on, a bar's tip says that the bar may be in the wrong place.
const DOUBTFUL_START_NS = 1e6;
// An operation holds that error in 32 bits, so a larger one arrives as this.
const LARGEST_CLOCK_ERROR_NS = 2 ** 31 - 1;
let chosenMoment = 0;

function momentLabel({kind, rank, delay, time}) {
  if (kind === "delay") return `Rank ${rank} late by ${d3.format(".3r")(delay / 1e6)} ms at ${durationText(time)}`;
  return kind === "hang" ? "The hang" : "The last operations";
}

// An operation as an object, with a bar `from` one time `to` another. One that is stuck lasts to the end of its trace.
function decodeOperation(values, traceEnd) {
  const op = Object.fromEntries(data.moment_keys.map((key, index) => [key, values[index] ?? undefined]));
  for (const key of ["op", "dtype", "algo", "proto", "state", "untimed", "site"])
    op[key] = data.moment_words[op[key]] || undefined;
  op.queued = op.state === "enqueued";
  op.stuck = op.queued || op.state === "started" || op.state === "aborted";
  op.from = op.start ?? op.call;
  op.to = op.stuck ? Math.max(traceEnd, op.from) : op.from;
  if (op.duration !== undefined && op.start !== undefined) op.to = op.start + op.duration;
  return op;
}

function layOutTrack({rank, last, ops: encoded}) {
  const all =
      encoded.map((values) => decodeOperation(values, last)).filter((op) => op.from !== undefined && view.has(op.comm));
  // Behind a stuck kernel there is always a queue. It matters only on a rank that is to blame or runs nothing.
  const running = all.some((op) => op.stuck && !op.queued);
  const ops = all.filter((op) => !op.queued || !running || blamed.get(rank) === "fault");
  // What waits in the queue cannot start before the operations ahead of it have ended.
  const lastEnd = d3.max(ops, (op) => (op.stuck ? undefined : op.to));
  for (const op of ops)
    if (op.queued) op.from = Math.max(op.from, lastEnd ?? op.from);
  // They come in the order of their launches, and kernels on different streams can start in another.
  ops.sort((one, other) => one.from - other.from);
  const laneEnds = [];
  for (const op of ops) {
    const free = laneEnds.findIndex((end) => end <= op.from);
    op.lane = free >= 0 ? free : Math.min(laneEnds.length, MOST_LANES - 1);
    laneEnds[op.lane] = op.to;
  }
  return {rank, ops, lanes: laneEnds.length};
}

function operationTitle(op, rank) {
  if (op.peer === undefined) return op.op;
  return op.op === "Send" ? `Send ${rank}→${op.peer}` : `Recv ${op.peer}→${rank}`;
}

function describeOperation(op, rank) {
  const comm = data.comms[op.comm];
  const states = {started: "started and never finished", enqueued: "enqueued and never started", aborted: "aborted"};
  const known = (label, value, text) => value !== undefined && [label, text(value)];
  const startError = op.clock_error < LARGEST_CLOCK_ERROR_NS ? durationText(op.clock_error) : "seconds";
  return {
    title: `${operationTitle(op, rank)} on rank ${rank}`,
    lines: [
      ["State", states[op.state]],
      ["Called from", op.site],
      comm && ["Communicator", comm.label],
      comm && ["Members", rankRanges(comm.ranks)],
      known("Peer", op.peer, rankText),
      known("Root", op.root, rankText),
      known("Call", op.seq, (seq) => `number ${countText(seq)}`),
      known("Count", op.count, (count) => `${countText(count)} × ${op.dtype ?? "unknown type"}`),
      known("Size", op.bytes, bytesText),
      known("Algorithm", op.algo, () => algorithmText(op)),
      op.kernel_ops > 1 && ["Kernel", `shared by ${counted(op.kernel_ops, "operation")}`],
      op.clock_error >= DOUBTFUL_START_NS && ["Start", `may be off by ${startError}`],
      op.stuck             ? ["Stuck for", durationText(op.to - op.from)]
          : op.lower_bound ? ["On the GPU", `at least ${durationText(op.duration)}`]
          : op.untimed     ? ["No GPU time", data.untimed_labels[op.untimed] ?? op.untimed]
                           : ["On the GPU", durationText(op.duration)],
      known("Waiting", op.wait,
            (ns) => durationText(ns) + (op.waited_for === undefined ? "" : ` for rank ${op.waited_for}`)),
      known("Algorithm bandwidth", op.algbw, rateText),
      known("Bus bandwidth", op.busbw, rateText),
    ],
  };
}

// The time to count from and the window to show first: the delay with its surroundings, or the last operations.
function firstView(moment, tracks) {
  if (moment.kind === "delay")
    return {origin: moment.time, first: [moment.time - 1.6 * moment.delay, moment.time + 0.9 * moment.delay]};
  const ops = tracks.flatMap((track) => track.ops);
  const end =
      d3.max(ops, (op) => (op.stuck ? (op.queued ? undefined : op.from) : op.to)) ?? d3.max(ops, (op) => op.from);
  const start = d3.median(tracks, (track) => track.ops[Math.max(track.ops.length - FIRST_VIEW_OPS, 0)].from);
  // It spans at least 10 µs. Stuck operations get room after the end, for their names.
  const width = Math.max(end - start, 1e4);
  return {origin: end, first: [end - width, end + width * (ops.some((op) => op.stuck) ? 0.45 : 0.02)]};
}

function paintOperation(plot, palette, op, rank, x, top, bottom) {
  const pixel = (ns) => clamp(x(ns), -2, plot.width + 2);
  const [left, waitEnd] = [pixel(op.from), pixel(op.from + (op.wait ?? 0))];
  const right = Math.max(pixel(op.to), left + 1);
  if (right < 0 || left > plot.width) return;
  const context = plot.context;
  const mostlyWaiting = !op.stuck && !op.untimed && waitEnd - left > right - waitEnd;
  let ink = mostlyWaiting ? "#3d2600" : "#fff";
  if (op.stuck) {
    const culprit = blamed.get(rank) === "fault";
    plot.fill(culprit ? palette.fault : palette.blocked, left, top, right, bottom);
    ink = culprit ? palette.card : palette.fault;
  } else if (op.untimed || op.wait === undefined) {
    plot.fill(op.untimed ? palette.faint : palette.unsplit, left, top, right, bottom);
    if (!op.untimed) ink = palette.ink;
  } else {
    plot.fill(palette.wait, left, top, waitEnd, bottom);
    plot.fill(palette.transfer, Math.min(waitEnd, right - 1), top, right, bottom);
  }
  if (right - left > 6) plot.fill(palette.card, right - 1, top, right, bottom);

  // The longest name that fits goes on the longer part of the bar.
  const [from, to] = mostlyWaiting ? [left, waitEnd] : [op.stuck ? left : waitEnd, right];
  const title = operationTitle(op, rank);
  const suffix = op.queued                           ? ", never started"
      : op.stuck                                     ? ", never finished"
      : mostlyWaiting && op.waited_for !== undefined ? `, waits for rank ${op.waited_for}`
                                                     : "";
  const group = data.comms[op.comm] ? ` in ${data.comms[op.comm].label}` : "";
  const fits = (text) => context.measureText(text).width < to - Math.max(from, 0) - 10;
  const text = to - from > 30 && bottom - top >= 12 && [title + group + suffix, title + suffix, title].find(fits);
  context.fillStyle = ink;
  if (text) context.fillText(text, Math.max(from, 0) + 5, (top + bottom) / 2 + 4);
}

// Lets the reader move and zoom within the scale `whole`, down to a width of 1 µs. It starts with the times `first`,
// and calls `show(scale)` at every change. The wheel alone is left for scrolling the page.
function addZoom(plot, caption, whole, first, show) {
  const span = whole.domain()[1] - whole.domain()[0];
  const area = [[0, 0], [plot.width, plot.height]];
  const zoom = d3.zoom().extent(area).translateExtent(area).scaleExtent([1, Math.max(span / 1e3, 1)]);
  zoom.filter(() => (d3.event.type === "wheel" ? d3.event.ctrlKey || d3.event.metaKey : !d3.event.button));
  zoom.on("zoom", () => show(d3.event.transform.rescaleX(whole)));
  plot.surface.classed("movable", true).call(zoom);
  const start = d3.zoomIdentity.scale(span / (first[1] - first[0])).translate(-whole(first[0]), 0);
  const reset = () => plot.surface.call(zoom.transform, start);
  const addButton = (text, label, act) =>
      caption.append("button").attr("aria-label", label).text(text).on("click", act);
  addButton("+", "Zoom in", () => plot.surface.call(zoom.scaleBy, 2));
  addButton("−", "Zoom out", () => plot.surface.call(zoom.scaleBy, 0.5));
  addButton("Reset", "Reset the zoom", reset);
  reset();
}

function drawTimeline() {
  const {figure, caption} = startFigure("moments", "Around");
  const moment = data.moments[chosenMoment];
  if (!moment) return addEmpty(figure, "The traces hold no operation.");
  caption.select("h3").style("margin-right", 0);
  addSelect(caption, "moment", data.moments.map((one, index) => [index, momentLabel(one)]), chosenMoment, (index) => {
    chosenMoment = index;
    drawTimeline();
  });
  caption.select("select").style("margin-right", "auto");
  const tracks = moment.tracks.map(layOutTrack).filter((track) => track.ops.length > 0);
  if (tracks.length === 0)
    return addEmpty(figure, "The ranks kept for this moment ran nothing here in the chosen communicator.");

  const lanes = d3.sum(tracks, (track) => track.lanes);
  const laneHeight = lanes <= 8 ? 28 : lanes <= 24 ? 20 : 14;
  let height = 0;
  for (const track of tracks) {
    track.top = height + 3;
    height += track.lanes * laneHeight + 5;
  }
  const plot = new Plot(figure, height, {left: 72, top: 4});
  for (const {rank, top} of tracks) {
    const label = plot.beside.append("text").attr("class", rankClass(rank)).text(`Rank ${rank}`);
    label.attr("text-anchor", "end").attr("x", -8).attr("y", top + laneHeight / 2 + 3);
  }

  const ops = tracks.flatMap((track) => track.ops);
  const {origin, first} = firstView(moment, tracks);
  const extent = d3.extent([...first, ...ops.flatMap((op) => [op.from, op.to])]);
  const whole = d3.scaleLinear(extent, [0, plot.width]);
  const palette =
      Object.fromEntries(["wait", "transfer", "unsplit", "fault", "faint", "card", "grid", "slow", "ink"].map(
          (name) => [name, colour(name)]));
  palette.blocked = d3.interpolateRgb(palette.card, palette.fault)(0.16);
  let x = whole;
  const pixel = (ns) => clamp(x(ns), 0, plot.width);
  function paint() {
    const context = plot.context;
    context.clearRect(0, 0, plot.width, plot.height);
    context.font = `500 11px ${colour("sans")}`;
    for (const track of tracks) {
      const middle = track.top + Math.floor(laneHeight / 2) - 1;
      // Only the stretch whose operations were kept has a line: beyond it, nothing is known.
      const lastEnd = d3.max(track.ops, (op) => op.to);
      plot.fill(palette.grid, pixel(track.ops[0].from), middle, pixel(lastEnd), middle + 2);
      if (moment.kind === "delay" && track.rank === moment.rank) {
        paintBand(track, [moment.time - moment.delay, moment.time], `late by ${durationText(moment.delay)}`,
                  d3.interpolateRgb(palette.card, palette.slow)(0.14), palette.slow);
      } else if (moment.kind === "hang" && blamed.get(track.rank) === "fault" && !view.comms &&
                 !track.ops.some((op) => op.stuck)) {
        paintBand(track, [lastEnd, extent[1]], "no further call", palette.fault, palette.card);
      }
      for (const op of track.ops) {
        const top = track.top + op.lane * laneHeight;
        paintOperation(plot, palette, op, track.rank, x, top, top + laneHeight - 1);
      }
    }
    plot.timeAxis(x, `Time from ${durationText(origin)} into the trace`, origin);
  }
  function paintBand({top}, times, text, fill, ink) {
    const [left, right] = times.map(pixel);
    plot.fill(fill, left, top, right, top + laneHeight - 1);
    plot.context.fillStyle = ink;
    const {width} = plot.context.measureText(text);
    if (right - left > width + 10) plot.context.fillText(text, (left + right - width) / 2, top + laneHeight / 2 + 3.5);
  }

  addZoom(plot, caption, whole, first, (zoomed) => {
    x = zoomed;
    paint();
  });

  plot.onHover((px, py) => {
    const track = tracks.find(({top, lanes: count}) => py >= top && py < top + count * laneHeight);
    const distance = (op) => Math.max(x(op.from) - px, px - x(op.to), 0);
    const near = track?.ops.filter((op) => op.lane === Math.floor((py - track.top) / laneHeight) && distance(op) < 4);
    return near?.length ? describeOperation(nearest(near, distance), track.rank) : null;
  });
  addLegend(figure, [
    ["Transfer", palette.transfer],
    ["Waiting for peers", palette.wait],
    ops.some((op) => !op.stuck && !op.untimed && op.wait === undefined) && ["Transfer or waiting", palette.unsplit],
    ops.some((op) => !op.stuck && op.lower_bound) && ["Ran at least this long", palette.faint],
    ops.some((op) => !op.stuck && op.untimed && !op.lower_bound) &&
        ["No GPU time; shown as the host saw it", palette.faint],
    ops.some((op) => op.stuck) && ["Blocked", palette.blocked],
    moment.kind === "hang" && data.culprits.length > 0 && ["Culprit", palette.fault],
  ]);
  const shown = `${tracks.length} of ${counted(view.ranks.length, "rank")}`;
  if (tracks.length < view.ranks.length)
    addNote(figure, `This shows ${shown}. To see the others, run “nccl-profiler export --format perfetto”.`);
}
