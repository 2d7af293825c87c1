// What outlives a reload. Each server behind one proxy has its own.
// Storage may be turned off or full, and the page works without it.

export const PREFIX = `mlcspec:${location.pathname}:`;
export const NOT_STORED = "The browser's storage is full or off, so a reload will lose messages.";

// Not randomUUID, which a page on plain HTTP lacks.
export const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

class Store {
  constructor(area) {
    this.area = area; // by name, since even looking at one may throw
  }

  load(name) {
    try {
      return JSON.parse(window[this.area].getItem(PREFIX + name));
    } catch {
      return null;
    }
  }

  /** Returns whether that worked. Null removes the value. */
  save(name, value) {
    try {
      if (value === null) window[this.area].removeItem(PREFIX + name);
      else window[this.area].setItem(PREFIX + name, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  }

  names() {
    try {
      return Object.keys(window[this.area]).map(nameOf).filter(Boolean);
    } catch {
      return [];
    }
  }
}

export const nameOf = (key) => (key?.startsWith(PREFIX) ? key.slice(PREFIX.length) : null);
export const thisTab = new Store("sessionStorage");
export const allTabs = new Store("localStorage");
