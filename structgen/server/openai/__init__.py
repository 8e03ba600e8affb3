"""OpenAI's protocol, translated to and from the native one."""
