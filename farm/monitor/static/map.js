// Draws the map of a step's tasks. A cell is one task, or a range of tasks with one stripe per state.
const MAX_CELL_PITCH = 34;
const TARGET_HEIGHT = 215;
const tooltip = document.getElementById("tooltip");
const formatNumber = (number) => number.toLocaleString("en");

function getStateColor(canvas, state) {
  canvas.className = `is-${state}`;
  const color = getComputedStyle(canvas).getPropertyValue("--fill");
  canvas.className = "";
  return color;
}

function drawCell(context, x, y, cellSize, counts, colors) {
  const total = counts.reduce((sum, count) => sum + count);
  // Each state gets a minimum share of the cell, so that one failure among hundreds stays visible.
  const shares = counts.map((count) => (count ? Math.max(count / total, 0.3) : 0));
  const scale = cellSize / shares.reduce((sum, share) => sum + share);
  context.save();
  context.beginPath();
  context.roundRect(x, y, cellSize, cellSize, cellSize / 5);
  context.clip();
  let top = y;
  shares.forEach((share, index) => {
    context.fillStyle = colors[index];
    context.fillRect(x, top, cellSize, share * scale);
    top += share * scale;
  });
  context.restore();
}

export function drawMap(canvas, navigateTo) {
  const { first_position: firstPosition, tasks_per_cell: tasksPerCell, states, cells, indices } = JSON.parse(canvas.dataset.map);
  const width = canvas.clientWidth;
  const pitch = Math.max(6, Math.min(MAX_CELL_PITCH, Math.floor(Math.sqrt((width * TARGET_HEIGHT) / cells.length))));
  const columns = Math.max(1, Math.floor(width / pitch));
  const height = Math.ceil(cells.length / columns) * pitch;
  const colors = states.map((state) => getStateColor(canvas, state));
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const cellSize = pitch - Math.max(1, Math.round(pitch / 8));
  cells.forEach((counts, index) => {
    drawCell(context, (index % columns) * pitch, Math.floor(index / columns) * pitch, cellSize, counts, colors);
  });

  function findCell({ offsetX, offsetY }) {
    const column = Math.floor(offsetX / pitch);
    const index = Math.floor(offsetY / pitch) * columns + column;
    return column < columns && cells[index] ? index : null;
  }

  function describeCell(index) {
    const counts = cells[index];
    if (indices) return `Index ${indices[index]}: ${states[counts.indexOf(1)]}`;
    const start = firstPosition + index * tasksPerCell;
    const end = start + counts.reduce((sum, count) => sum + count) - 1;
    const parts = states.flatMap((state, stateIndex) => (counts[stateIndex] ? `${formatNumber(counts[stateIndex])} ${state}` : []));
    return `Tasks ${formatNumber(start)}–${formatNumber(end)}: ${parts.join(", ")}`;
  }

  canvas.onmouseleave = () => (tooltip.hidden = true);
  canvas.onmousemove = (event) => {
    const index = findCell(event);
    tooltip.hidden = index === null;
    canvas.style.cursor = index === null ? "" : "pointer";
    if (index === null) return;
    tooltip.textContent = describeCell(index);
    tooltip.style.left = `${Math.min(event.clientX + 12, innerWidth - tooltip.offsetWidth - 24)}px`;
    tooltip.style.top = `${event.clientY + 16}px`;
  };
  canvas.onclick = (event) => {
    const index = findCell(event);
    const { step } = canvas.dataset;
    if (index === null) return;
    tooltip.hidden = true;
    if (indices) location.assign(`${location.pathname}/${step}/${firstPosition + index}`);
    else navigateTo(`?${new URLSearchParams({ step, from: firstPosition + index * tasksPerCell, count: tasksPerCell })}`);
  };
}
