// Runs once for each kind of effect. A kind has a component of its own, so that no effect overwrites another.
const wi = window.weightInspector;
wi.send ??= (action, value = "null") => trigger("click", { action, value });

let handled = null;
watch("value", () => {
  const effect = JSON.parse(props.value || "{}");
  if (effect.id === handled) return;
  handled = effect.id;
  wi.effects[effect.kind](effect.value);
});
