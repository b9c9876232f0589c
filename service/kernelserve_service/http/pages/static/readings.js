// Reads the node, and turns its counters into what happened between two readings.
"use strict";

const CACHE_AGE_MS = 60_000;

/** Watching a node is not work for it. Pages and refusals before routing count as `other`. */
const MONITORING =
  /^(other|\/metrics|\/healthz|\/readyz|\/v2\/health\/.*|\/v1\/(status|replicas|cache))$/;

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

/** Prometheus samples, by the text that names each series. */
class Samples extends Map {
  static parse(text) {
    const samples = new Samples();
    for (const [, series, name, pairs = "", value] of text.matchAll(
      /^((\w+)(?:\{(.*)\})?) (\S+)$/gm,
    )) {
      const labels = Object.fromEntries(
        [...pairs.matchAll(/(\w+)="([^"]*)"/g)].map((m) => m.slice(1)),
      );
      if (MONITORING.test(labels.route)) continue;
      samples.set(series, {
        ...labels,
        name: name.replace("kernelserve_", ""),
        value: Number(value),
      });
    }
    return samples;
  }

  static merge(many) {
    return many.reduce((merged, samples) => merged.add(samples), new Samples());
  }

  add(other, sign = 1) {
    for (const [series, sample] of other) {
      this.set(series, { ...sample, value: (this.get(series)?.value ?? 0) + sign * sample.value });
    }
    return this;
  }

  select(name, matches = () => true) {
    return [...this.values()].filter((sample) => sample.name === name && matches(sample));
  }

  total(name, matches) {
    return sum(this.select(name, matches), (sample) => sample.value);
  }

  /** A replica that has been started again counts from zero. */
  since(earlier) {
    const started = (samples) => samples.total("process_start_time_seconds");
    return started(this) === started(earlier) ? new Samples(this).add(earlier, -1) : this;
  }

  meanSeconds(matches) {
    return (
      this.total("request_seconds_sum", matches) / this.total("request_seconds_count", matches)
    );
  }

  /** The lowest of the histogram's bounds that this share of one route's requests kept under. */
  secondsUnder(share, matches) {
    const count = this.total("request_seconds_count", matches);
    const buckets = this.select("request_seconds_bucket", matches);
    return count ? Number(buckets.find(({ value }) => value >= share * count).le) : NaN;
  }
}

class Reader {
  #latest = new Map();
  #time;
  #cache = {};

  /** A replica that answered has `samples`, and from its second answer on also their `change`. */
  async read() {
    const listed = (await get("v1/replicas")).replicas;
    const time = performance.now();
    const replicas = await Promise.all(listed.map((replica) => this.#readReplica(replica)));
    const live = replicas.filter((replica) => replica.samples);
    const samples = Samples.merge(live.map((replica) => replica.samples));
    const change = Samples.merge(live.map((replica) => replica.change ?? []));
    const seconds = (time - this.#time) / 1000;
    this.#time = time;
    this.#latest = new Map(live.map((replica) => [replica.name, replica.samples]));
    return {
      time,
      seconds,
      replicas,
      live,
      samples,
      change,
      disk: await this.#readDisk(live, samples),
    };
  }

  async #readReplica(replica) {
    const status = replica.ready && (await get("v1/status", replica.name).catch(() => null));
    if (!status) return replica;
    const samples = Samples.parse(status.metrics);
    const earlier = this.#latest.get(replica.name);
    return { ...replica, ...status, samples, change: earlier && samples.since(earlier) };
  }

  /** Measuring the folder is slow, so one replica does it, after a compile or once in a while. */
  async #readDisk([replica], samples) {
    const compiled = samples.total("runs_total", ({ cache }) => cache === "compiled");
    if (replica && !(compiled === this.#cache.compiled && Date.now() < this.#cache.expires)) {
      const cache = await get("v1/cache", replica.name).catch(() => null);
      if (cache) this.#cache = { disk: cache.disk, compiled, expires: Date.now() + CACHE_AGE_MS };
    }
    return this.#cache.disk;
  }
}
