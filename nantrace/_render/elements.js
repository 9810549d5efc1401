"use strict";
// Helpers that make the page's elements.

const byId = (id) => document.getElementById(id);

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// Shows the page's one tooltip beside a point of the window.
function showTip(x, y, children) {
  const tip = byId("tip") ?? document.body.appendChild(Object.assign(make("div"), { id: "tip", role: "status" }));
  tip.hidden = false;
  tip.style.left = 0; // so that its width does not depend on where it was before
  tip.replaceChildren(...children);
  const [width, height] = [tip.offsetWidth, tip.offsetHeight];
  tip.style.left = `${Math.max(x + width + 34 < innerWidth ? x + 14 : x - 14 - width, 0)}px`;
  tip.style.top = `${Math.max(Math.min(y > innerHeight / 2 ? y - 14 - height : y + 14, innerHeight - height), 0)}px`;
}

function hideTip() {
  if (byId("tip")) byId("tip").hidden = true;
}

