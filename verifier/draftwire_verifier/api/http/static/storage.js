// Keeps chats and settings in this browser. Each chat has a key of its own, so that two tabs do not undo each other.

const CHAT = "draftwire-chat-v1:";
const SETTINGS = "draftwire-settings-v1";

function read(key) {
  return JSON.parse(localStorage.getItem(key));
}

export function loadChat(id) {
  return read(CHAT + id);
}

// Returns every chat, the most recent first.
export function listChats() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(CHAT));
  return keys.map(read).sort((first, second) => second.updated - first.updated);
}

export function saveChat(chat) {
  try {
    localStorage.setItem(CHAT + chat.id, JSON.stringify({ ...chat, updated: Date.now() }));
  } catch {
    throw new Error("This chat is not saved, since the browser's storage is full. Delete some chats.");
  }
}

export function deleteChat(id) {
  localStorage.removeItem(CHAT + id);
}

export function loadSettings() {
  return read(SETTINGS) ?? {};
}

export function saveSetting(name, value) {
  localStorage.setItem(SETTINGS, JSON.stringify({ ...loadSettings(), [name]: value }));
}
