"""What invented conversations are about. The model finishes an opening that breaks off."""

# fmt: off
_SUBJECTS = """
ancient Egypt, the Roman Empire, the Cold War, the French Revolution, medieval trade, the Mongols,
the printing press, the Second World War, colonial India, the Aztecs, civil rights, democracy,
elections, international law, taxes, inflation, banking, the stock market, saving for retirement,
starting a business, marketing, customer service, job interviews, remote work, project management,
negotiation, renting a flat, insurance, photosynthesis, evolution, genetics, bacteria, vaccines,
the immune system, the human brain, sleep, nutrition, diabetes, heart disease, anxiety, exercise,
first aid, black holes, the solar system, space travel, gravity, quantum physics, electricity,
chemical reactions, metals, volcanoes, earthquakes, oceans, weather, climate change, solar power,
recycling, farming, forests, whales, birds, insects, dogs, cats, gardening, baking bread, coffee,
Italian cooking, vegetarian meals, travel in Japan, Paris, Brazil, Africa, Australia, New York,
mountains, camping, trains, cars, bicycles, aircraft, bridges, architecture, home repair, football,
basketball, chess, running, yoga, video games, jazz, classical music, the guitar, painting, films,
photography, Shakespeare, poetry, novels, mythology, religion, ethics, free will, logic, psychology,
friendship, parenting, weddings, school, university, learning languages, grammar, public speaking,
journalism, social media, privacy, the internet, computer security, smartphones, robots, databases,
machine learning, cloud computing, operating systems, statistics, a local election, a new hospital,
a company merger, a court case, a museum, a storm, a scientific study, a festival, a lighthouse,
a detective, a dragon, a lost child, an old friend, a small village, a long journey, a birthday
"""
_ALGORITHMS = """
a list of numbers, a string, a linked list, a binary tree, a dictionary, a matrix, a graph, a stack,
a queue, a CSV file, JSON data, a text file, dates, prime numbers, the Fibonacci sequence, sorting,
binary search, recursion, regular expressions, an HTTP request, a bank account, user passwords,
word counts, duplicates, a cache, threads, command-line arguments, a shopping cart, two arrays
"""
_MATHEMATICS = """
fractions, percentages, a triangle, a circle, a rectangle, probability, a linear equation, ratios,
a quadratic equation, derivatives, integrals, averages, speed and distance, interest, sequences
"""

FILLERS = {
    name: [entry.strip() for entry in entries.split(",")]
    for name, entries in {
        "subject": _SUBJECTS,
        "data": _ALGORITHMS,
        "mathematics": _MATHEMATICS,
        "code": "Python, Python, Python, Python, Python, JavaScript, Java, C++, C, Go, Rust, Bash",
        "language": "French, German, Spanish, French, German, Spanish, Italian, Portuguese",
        "name": "Anna, Tom, A farmer, A shop, Maria, A teacher, A library, Sam, A baker, A factory",
        "role": "a doctor, a pirate, a tour guide, a historian, a chef, a lawyer, a coach, a robot",
        "figure": "the mayor, a minister, the police, a judge, a footballer, a singer, a surgeon",
        "piece": "short story, poem, letter, blog post, speech, dialogue, review, news article",
    }.items()
}

# Weight, and openings. {passage} and {sentence} are taken from earlier answers. {word} and {Word}
# are from the vocabulary, so that a head meets tokens that no list of subjects would bring up.
OPENINGS = [
    (14, [
        "I am curious about {subject}. What", "I have a question about {subject}. How",
        "Thinking about {subject}, why", "Explain how", "What is the difference between",
        "What are the", "How do I", "Why does", "Who was", "Can you help me",
        "Tell me about {subject}.", "Explain {subject} in simple terms.",
        "Give me {small} tips on {subject}.", "List {small} facts about {subject}.",
        "Compare {subject} and", "What are the pros and cons of",
        "I need advice about {subject}. My", "Make a plan for", "Give the history of {subject}.",
    ]),
    (16, [
        "Tell me about {Word}.", "What is {Word} known for?", "Where is {Word}",
        "When did {Word}", "Who is {Word}", "who was the first", "when was the {word}",
        "where does the {word}", "What does {word} mean in", "How does {word} affect",
        "How are {word} and {word} related?", "Discuss the role of {word} in",
    ]),
    (18, [
        "Write a {piece} about {subject}.", "Write a {piece} about {subject}, in which",
        "Write a {piece} that uses the words {word}, {word} and {word}.",
        "Write an email to my", "Write an email about {subject}, asking",
        "Write a paragraph about {Word} and {word}.", "Suggest {small} ideas for",
        "Write a news report from {Word} about {figure}, with names, dates and quotations.",
        "Write a news report that begins: {Word} said on Monday that",
        "Write an encyclopedia entry on {Word}, with dates.",
        "Pretend that you are", "Act as {role}, and stay in character. What",
    ]),
    (12, [
        "Write a {code} function that", "Write a {code} function that takes {data} and",
        "Write a {code} program that works with {data}. It should", "Implement a {code} class for",
        "Show an example of {data} in {code}.", "In {code}, how do I", "Write a SQL query that",
        "Fix the bug in this code:\n```python\ndef", "Explain this code:\n```python\nimport",
        "Write unit tests for a function that", "Give me a JSON object that describes {subject}.",
    ]),
    (12, [
        "{name} has {number}", "{name} buys {small}", "{name} sells {number}",
        "A train travels {number}", "Solve for x: {small}x + {number} =", "What is {number}% of",
        "Solve this step by step. If {small}", "Here is a problem about {mathematics}. Find",
        "Explain {mathematics} with a worked example.", "Calculate the", "Prove that",
        "Here is a riddle. If", "{name} spends ${number} on",
    ]),
    (12, [
        "Translate into {language}: {sentence}", 'Translate this to {language}:\n"{sentence}"',
        "Translate the following text from English to {language}.\n\n{sentence} {sentence}",
        "Rewrite this more formally: {sentence}", "Correct the grammar: {sentence}",
        "Put this German into English: Die", "What is this in English? Nach dem",
        "Translate from German: Am Montag hat", "Translate from French into English: Les",
        "Give this in English: Selon le", "Translate this Spanish into English: El",
    ]),
    (16, [
        "Summarize the following text.\n\n{passage}", "{passage}\n\nSummarize this briefly.",
        "{passage}\n\nList the main points of the text above.",
        "Read the passage and answer the question.\n\n{passage}\n\nQuestion: What",
        "{passage}\n\nAccording to the passage, why", "Context: {passage}\n\nQuestion: How",
        "Rewrite the following so that it is clearer.\n\n{passage}",
        "Extract the names, places and numbers as JSON.\n\n{passage}",
        "What happened, in three sentences?\n\n{passage}", "{passage}\nwho", "{passage}\nwhen",
    ]),
]

FOLLOW_UPS = [
    "Summarize that in a few sentences.", "Can you give an example?", "Explain that in detail.",
    "Put the main points in a list.", "Rewrite it more simply.", "Thanks. What about", "Why does",
    "Based on the text above, what", "How would I", "Now tell me about {subject}.",
    "Translate the first sentence into {language}.",
]
# fmt: on
