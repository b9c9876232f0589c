// What both pages need: calling the service, and asking for its token.
// These scripts are not modules, for which a browser sends an Origin that the service may refuse.
"use strict";

const TIMEOUT_MS = 10_000;

const $ = (selector) => document.querySelector(selector);
const token = () => sessionStorage.getItem("kernelserve-token");

/** A string among the children becomes text, never markup. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function get(path, replica) {
  const headers = {};
  if (token()) headers.Authorization = `Bearer ${token()}`;
  if (replica) headers["Kernelserve-Replica"] = replica;
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const reply = await fetch(path, { headers, signal, cache: "no-store" });
  if (reply.ok) return reply.json();
  const { error = `status ${reply.status}` } = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(error), { status: reply.status });
}

/** Does the work, and asks for a token for as long as the service refuses it. */
async function withToken(work) {
  for (;;) {
    try {
      return await work();
    } catch (error) {
      if (error.status !== 401) throw error;
      await askForToken();
    }
  }
}

async function askForToken() {
  const input = element("input", {
    type: "password",
    required: true,
    pattern: "[ -~]+",
    title: "A token is one line of ASCII text.",
  });
  const form = element(
    "form",
    { className: "card", id: "token" },
    element("label", {}, "This service needs its token", input),
    element("button", {}, "Continue"),
    element("p", { role: "alert", className: "bad" }, token() ? "That token is wrong." : ""),
  );
  sessionStorage.removeItem("kernelserve-token");
  $("main").hidden = true;
  showState("");
  document.body.append(form);
  input.focus();
  await new Promise((submitted) => {
    form.onsubmit = (event) => submitted(event.preventDefault());
  });
  sessionStorage.setItem("kernelserve-token", input.value.trim());
  form.remove();
}

function showState(text, className = "") {
  // A screen reader would say it again each time that it was set.
  if ($("#state").textContent !== text)
    Object.assign($("#state"), { textContent: text, className });
}

function showFailure(error) {
  showState(
    error.status ? `The service says: ${error.message}` : "The service does not answer",
    "bad",
  );
}
