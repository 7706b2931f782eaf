// Asks for confirmation before any button with a data-confirm attribute acts, on farm's pages and Flower's.
// The listener captures the event, so it runs before the button's own.
addEventListener("click", (event) => {
  const question = event.target.closest("[data-confirm]")?.dataset.confirm;
  if (question && (event.detail > 1 || !confirm(question))) event.stopPropagation();
}, { capture: true });
